"""`reit notebooks`: copy the notebooks out of the package."""

from pathlib import Path

from reit_study.resources import ROOT

NOTEBOOKS = ROOT / "notebooks"


def copy_notebooks(destination: Path) -> None:
    """Copy each .ipynb. One that is already there is the user's, and stays as it is."""
    destination = destination.expanduser()
    copied, kept = 0, []
    for original in sorted(NOTEBOOKS.glob("*/*.ipynb")):
        copy = destination / original.relative_to(NOTEBOOKS)
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(original.read_bytes())
            copied += 1
        elif copy.read_bytes() != original.read_bytes():
            kept.append(copy.name)
    print(f"Copied {copied} notebooks to {destination}. Start with those in tutorials/.")
    if kept:
        print(f"Kept your own version of {', '.join(kept)}. Remove one to get it afresh.")
