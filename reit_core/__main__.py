"""`python -m reit_core`, the released spelling of `python -m reit_study`."""

from importlib import import_module

if __name__ == "__main__":
    raise SystemExit(import_module("reit_core.cli").main())
