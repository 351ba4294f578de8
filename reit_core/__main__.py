"""`python -m reit_core`, which is how torchrun starts the command."""

from reit_study.command.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
