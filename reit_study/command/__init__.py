"""The `reit` command, and the runner of notebooks."""
