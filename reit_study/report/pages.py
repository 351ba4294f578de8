"""index.html and the rendered notebooks. Neither needs a network."""

import html
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
from nbconvert import HTMLExporter

from reit_audit.rendering import render
from reit_study.report.explanations import explained, with_mathml, without_skipped
from reit_study.report.markup import SUMMARY_TAG, badge, summary_box
from reit_support.files import read_json
from reit_support.outputs import Outputs

Page = dict[str, Any]
READING_ORDER = (
    "table_s1",
    "audit",
    "defences",
    "ablations",
    "pretrained",
    "derivation",
    "table_s2",
    "cost",
    "backbones",
)

_NOTEBOOK_STYLE = """<link rel="icon" href="data:,"><style>
body > nav, body > main { max-width: 64rem; margin: auto }
body > nav { font: 15px system-ui, sans-serif; padding: 0.5rem 0.3rem }
nav a { color: #0b5cad; text-decoration: underline }
.highlight pre { white-space: pre-wrap !important; overflow-wrap: anywhere }
.jp-RenderedHTMLCommon table { table-layout: auto; margin-left: 0 }
.jp-RenderedHTMLCommon div, math[display="block"] { overflow-x: auto; overflow-y: hidden }
.jp-OutputArea-output img { max-width: 100%; height: auto }
</style>"""


def render_notebook(path: Path) -> str:
    """The notebook as a page that lies beside it, with equations in MathML in place of MathJax."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells = without_skipped(notebook.cells)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = with_mathml(cell.source)
    _move_the_answer_up(notebook.cells)
    exporter = HTMLExporter(exclude_input_prompt=True, exclude_output_prompt=True)
    page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": path.stem}})
    page = re.sub(r"<script\b.*?</script>", "", page, flags=re.DOTALL)
    navigation = (
        f'<nav><a href="../index.html#{quote(path.stem)}">← All results</a> · '
        f'<a href="{quote(path.name)}" download>This notebook as .ipynb</a></nav>'
    )
    page = page.replace("</head>", f"{_NOTEBOOK_STYLE}</head>", 1)
    return page.replace("<main>", f"{navigation}<main>", 1)


def _move_the_answer_up(cells: list[nbformat.NotebookNode]) -> None:
    """A notebook must run its parameters first, but its page can answer right under the title."""
    for cell in cells:
        for place, output in enumerate(cell.get("outputs", [])):
            if output.get("data", {}).get("text/html", "").startswith(SUMMARY_TAG):
                cell.outputs, opening = cell.outputs[:place], cell.outputs[place:]
                without_code = {"transient": {"remove_source": True}}
                cells.insert(1, nbformat.v4.new_code_cell(outputs=opening, metadata=without_code))
                return


def render_index(out: Path) -> str:
    """One page of all that the notebooks under `out` found, the paper's before the user's own."""
    found = [*sorted(out.glob("notebooks/*.ipynb")), *sorted(out.glob("notebooks/*.html"))]
    files = {path.stem: path for path in found if Outputs(out).owns(f"notebooks/{path.name}")}
    names = dict.fromkeys([*(name for name in READING_ORDER if name in files), *files])
    pages = {name: _page(out, name) for name in names}
    settings = defaultdict(list)
    for name, page in pages.items():
        if page.get("setting"):
            settings[page["setting"]].append(name)
    return render(
        Path(__file__).with_name("index.html"),
        title="ReiT: results",
        settings=settings,
        sections=[_section(files[name], page) for name, page in pages.items()],
        summary_box=summary_box,
        badge=badge,
        in_brief=_in_brief,
    )


def _section(file: Path, page: Page) -> dict[str, Any]:
    """A notebook's part of the index. Its `lead` and its `blocks` are HTML."""
    cells, summary = _cells(file.with_suffix(".ipynb")), page.get("summary", {})
    prose = [] if "problem" in page else cells
    return {
        "name": file.stem,
        "file": file.name,
        "title": _title(cells) or file.stem,
        "answer": page.get("problem") or summary.get("Answer"),
        "lead": page.get("lead", []),
        "claims": page.get("claims", []),
        "blocks": explained(prose, page["blocks"], summary_box(summary) if summary else ""),
    }


def _page(out: Path, name: str) -> Page:
    """Every key but `blocks` is optional."""
    try:
        return read_json(out / "pages" / f"{name}.json", "page")
    except FileNotFoundError:
        problem = f"{name} did not finish. Its notebook shows where."
    except ValueError:
        problem = f"The page of {name} cannot be read. Run that notebook again."
    return {"blocks": [f"<p>{html.escape(problem)}</p>"], "problem": problem}


def _cells(notebook: Path) -> list[nbformat.NotebookNode]:
    with suppress(OSError, ValueError):
        return nbformat.read(notebook, as_version=4).cells
    return []


def _title(cells: list[nbformat.NotebookNode]) -> str | None:
    for cell in cells:
        if cell.cell_type == "markdown" and (match := re.match("# (.+)", cell.source)):
            return match[1]
    return None


def _in_brief(evidence: str) -> str:
    first = evidence.partition(". ")[0].partition("; ")[0]
    return first.removeprefix("The gain is ").removesuffix(".")
