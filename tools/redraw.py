"""Execute notebooks from their .py, and rewrite all that follows from the shipped records.

python tools/redraw.py [NAME ...]    NAME is a notebook, or `deit` for that profile's results
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jupytext
import nbformat
from claims import write_tables
from nbclient import NotebookClient

from reit_study.resources import PAPER_NOTEBOOKS, ROOT, SHIPPED_RESULTS, shipped_results

DEIT_FIGURES = ("table_s1_queries.png",)  # those that docs/deit.md shows


def execute(script: Path, out: Path) -> None:
    notebook = jupytext.read(script)
    tagged = [n for n, c in enumerate(notebook.cells) if "parameters" in c.metadata.get("tags", [])]
    if script.parent != PAPER_NOTEBOOKS:  # a tutorial prints its own `out`
        tagged = []
    for number in tagged:
        notebook.cells[number].source += f"\nout = {str(out)!r}"
    NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True).execute()
    for number in tagged:
        notebook.cells[number].source = notebook.cells[number].source.rpartition("\n")[0]
    # Stable ids and no versions, so that an unchanged notebook gives an unchanged file.
    notebook.metadata.language_info = {"name": "python"}
    notebook.metadata.pop("widgets", None)
    notebook.metadata.jupytext.pop("text_representation", None)
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if not _is_a_progress_bar(out)]
    nbformat.write(notebook, script.with_suffix(".ipynb"))


def _is_a_progress_bar(output: nbformat.NotebookNode) -> bool:
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return is_widget or "\r" in output.get("text", "")


def draw_the_papers_model(out: Path) -> None:
    """The committed notebooks show the `cpu` profile, so `deit` is drawn apart."""
    names = sorted(index.stem for index in shipped_results("deit").glob("*.json"))
    command = ["reproduce", *names, "--profile", "deit", "--out", str(out)]
    subprocess.run([sys.executable, "-m", "reit_study", *command], check=True)
    shutil.copytree(out / "tables", shipped_results("deit") / "tables", dirs_exist_ok=True)
    for name in DEIT_FIGURES:
        shutil.copy(out / "figures" / name, ROOT / "figures" / f"deit_{name}")


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not names or "deit" in names:  # first, since the audit's figure reads its table
            draw_the_papers_model(Path(folder, "deit"))
        for script in sorted((ROOT / "notebooks").glob("*/*.py")):
            if not names or script.stem in names:
                print(script.stem, flush=True)
                execute(script, Path(folder))
        for kind, target in (("figures", ROOT / "figures"), ("tables", SHIPPED_RESULTS / "tables")):
            if Path(folder, kind).exists():
                shutil.copytree(Path(folder, kind), target, dirs_exist_ok=True)
    write_tables()


if __name__ == "__main__":
    main(sys.argv[1:])
