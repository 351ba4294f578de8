"""Notebook files: read one for a run, or copy ours out of the package (`reit notebooks`)."""

from pathlib import Path

import jupytext
import nbformat
from jupytext.config import load_jupytext_config, notebook_formats
from jupytext.paired_paths import InconsistentPath, paired_paths

from reit_study.resources import ROOT

NOTEBOOKS = ROOT / "notebooks"


def read_notebook(path: Path) -> nbformat.NotebookNode:
    """Read an .ipynb or a jupytext .py without its outputs, and check that it takes parameters."""
    notebook = _read(newer_script(path) or path)
    if not any("parameters" in cell.metadata.get("tags", []) for cell in notebook.cells):
        raise ValueError(f'{path} has no cell tagged "parameters", so no setting could reach it.')
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    notebook.metadata.kernelspec = {
        "name": "python3",
        "language": "python",
        "display_name": "Python 3",
    }
    notebook.metadata.pop("jupytext", None)  # an executed copy has no pair
    return notebook


def newer_script(path: Path) -> Path | None:
    """The script that jupytext pairs with this .ipynb, if it is newer and has other cells."""
    if path.suffix != ".ipynb":
        return None
    notebook, file = _read(path), str(path.absolute())
    formats = notebook_formats(notebook, load_jupytext_config(file), file)
    try:
        paired = [Path(name) for name, _ in paired_paths(file, "ipynb", formats)]
    except InconsistentPath:  # it was moved out of the folders that its pairing names
        return None
    for script in paired:
        is_newer = script.is_file() and script.stat().st_mtime_ns > path.stat().st_mtime_ns
        if is_newer and _cells(_read(script)) != _cells(notebook):
            return script
    return None


def _read(path: Path) -> nbformat.NotebookNode:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return jupytext.read(file, as_version=4, fmt=path.suffix)
    except (ValueError, nbformat.ValidationError) as error:
        raise ValueError(f"{path} is not a notebook.") from error


def _cells(notebook: nbformat.NotebookNode) -> list[tuple[str, list[str]]]:
    return [(cell.source.strip(), cell.metadata.get("tags", [])) for cell in notebook.cells]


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
