"""The harness of the paper's notebooks. The method and its audit are in `reit_core`."""
