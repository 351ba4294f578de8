"""The released home of the harness, which is `reit_study`. See `reit_core.aliases`."""
