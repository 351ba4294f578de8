"""Execute notebooks from their .py, and rewrite all that follows from the shipped records.

python tools/redraw.py [NAME ...]    NAME is a notebook. Without one, all are executed.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jupytext
import nbformat
from claims import write_tables
from nbclient import NotebookClient

from reit_study.resources import PAPER_NOTEBOOKS, ROOT, shipped_results

OPEN_ON_DEIT = ("table_s1", "audit")  # the small model has results for these too


def tables_of(profile: str) -> Path:
    return shipped_results("deit" if profile == "deit" else "cpu") / "tables"


def figure_of(profile: str, name: str) -> Path:
    return ROOT / "figures" / (f"deit_{name}" if profile == "deit" else name)


def execute(script: Path, profile: str | None = None) -> nbformat.NotebookNode:
    """Run a notebook, under its own profile or another, and ship its tables and figures."""
    notebook = jupytext.read(script)
    if script.parent != PAPER_NOTEBOOKS:
        return _run(notebook)
    (cell,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", []))
    source, place = cell.source, profile or ("deit" if script.stem in OPEN_ON_DEIT else "cpu")
    with tempfile.TemporaryDirectory() as out:
        cell.source += f"\nout = {out!r}\nkeep = 'all'"
        cell.source += f"\nprofile = {profile!r}" if profile else ""
        _run(notebook)
        for path in Path(out).glob("tables/*"):
            shutil.copy(path, tables_of(place))
        for path in Path(out).glob("figures/*"):
            shutil.copy(path, figure_of(place, path.name))
    cell.source = source
    return notebook


def _run(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    client = NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True)
    return client.execute()


def save(notebook: nbformat.NotebookNode, path: Path) -> None:
    """With stable ids and no versions, so that an unchanged notebook gives an unchanged file."""
    notebook.metadata.language_info = {"name": "python"}
    notebook.metadata.pop("widgets", None)
    notebook.metadata.jupytext.pop("text_representation", None)
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if not _is_a_progress_bar(out)]
    nbformat.write(notebook, path)


def _is_a_progress_bar(output: nbformat.NotebookNode) -> bool:
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return is_widget or "\r" in output.get("text", "")


def main(names: list[str]) -> None:
    for script in sorted((ROOT / "notebooks").glob("*/*.py")):
        if not names or script.stem in names:
            print(script.stem, flush=True)
            save(execute(script), script.with_suffix(".ipynb"))
            if script.stem in OPEN_ON_DEIT:  # second, as the small model's audit reads DeiT-T's
                execute(script, "cpu")
    write_tables()


if __name__ == "__main__":
    main(sys.argv[1:])
