"""`python -m reit_study`, which is how torchrun starts the `reit` command."""

from reit_study.command.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
