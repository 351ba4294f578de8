"""index.html and the rendered notebooks. Neither needs a network."""

import html
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
from latex2mathml.converter import convert

from reit_audit.rendering import render
from reit_study.report.markup import SCROLLING, SUMMARY_TAG, badge, picture, summary_box
from reit_study.resources import ANY_REQUEST, PAPER_NOTEBOOKS
from reit_support.files import read_json
from reit_support.outputs import Outputs
from reit_support.progress import notice

Page = dict[str, Any]
READING_ORDER = (
    "table_s1",
    "audit",
    "controls",
    "defences",
    "ablations",
    "pretrained",
    "derivation",
    "table_s2",
    "cost",
    "backbones",
)

_NOTEBOOK_STYLE = (
    """<link rel="icon" href="data:,"><style>
body > nav, body > main { max-width: 64rem; margin: auto }
body > nav { font: 15px system-ui, sans-serif; padding: 0.5rem 0.3rem }
nav a { color: #0b5cad; text-decoration: underline }
.highlight pre { white-space: pre-wrap !important; overflow-wrap: anywhere }
.jp-RenderedHTMLCommon table { table-layout: auto; margin-left: 0 }
.jp-RenderedHTMLCommon div, math[display="block"] { overflow-x: auto; overflow-y: hidden }
.jp-OutputArea-output img { max-width: 100%; height: auto }
"""
    + f"{SCROLLING}</style>"
)
# Code and an escaped dollar, which stay as they are, or else a formula.
_FORMULA = re.compile(r"(`+).*?\1|\\\$|(?P<dollars>\$\$?)(?P<latex>[^$`]+)(?P=dollars)", re.DOTALL)
# Python prints a warning between its file's path and a line of that file.
_WARNING = re.compile(r"^.+:\d+: \w*Warning: (?P<message>.*)(\n  .*)?", re.MULTILINE)
_NOT_ON_A_PAGE = {"jupyter-only", "injected-parameters"}  # the second has this machine's paths


def write_pages(
    outputs: Outputs, executed: Path | None, request: str | None, settings: str | None
) -> None:
    """A notebook's page and the index. One that fails must not hide the notebook's own error."""
    pages = [("index.html", lambda: render_index(outputs.folder), settings)]
    if executed is not None:
        page = f"notebooks/{executed.stem}.html"
        pages.insert(0, (page, lambda: render_notebook(executed), request))
    for page, rendering, asked in pages:
        try:
            outputs.write(page, rendering(), asked)
        except Exception as error:  # nbconvert's failures have no common base
            notice(f"Warning: {page} was not written ({type(error).__name__}: {error}).")


def write_pages_under_papermill(outputs: Outputs, name: str) -> None:
    """The notebook has a page if papermill is saving it as OUT/notebooks/NAME.ipynb."""
    path = outputs.folder / "notebooks" / f"{name}.ipynb"
    states = [cell.metadata.get("papermill", {}).get("status") for cell in _cells(path)]
    if is_running := "running" in states:
        outputs.claim(f"notebooks/{path.name}", path.read_bytes())
    write_pages(outputs, path if is_running else None, None, ANY_REQUEST)


def render_notebook(path: Path) -> str:
    """The notebook as a page that lies beside it, with equations in MathML in place of MathJax."""
    from nbconvert import HTMLExporter  # slow to import

    notebook = nbformat.read(path, as_version=4)
    notebook.cells = [
        c for c in notebook.cells if _NOT_ON_A_PAGE.isdisjoint(c.metadata.get("tags", []))
    ]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _FORMULA.sub(_mathml, cell.source)
        for output in cell.get("outputs", []):
            _link_to_its_file(output)
            _leave_out_source_paths(output)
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


def _mathml(match: re.Match[str]) -> str:
    if match["latex"]:
        with suppress(Exception):  # a formula with a slip stays text. The errors have no base.
            return convert(
                match["latex"], display="block" if match["dollars"] == "$$" else "inline"
            )
    return match[0]


def _link_to_its_file(output: nbformat.NotebookNode) -> None:
    """A figure gets its alt text, and a tap opens it at full size."""
    about = output.get("metadata", {}).get("image/png", {})
    if "file" in about:
        output.data = {
            "text/html": picture(output.data["image/png"], about.alt, f"../{about.file}")
        }


def _leave_out_source_paths(output: nbformat.NotebookNode) -> None:
    """A warning or an error shows only its message. The .ipynb keeps where it came from."""
    if output.get("name") == "stderr":
        output.text = _WARNING.sub(r"Warning: \g<message>", output.text)
    elif output.output_type == "error":
        output.traceback = [f"{output.ename}: {output.evalue}"]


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
    present = [*files, *(path.stem for path in sorted(out.glob("pages/*.json")))]
    names = dict.fromkeys([*(name for name in READING_ORDER if name in present), *present])
    pages = {name: _page(out, name) for name in names}
    # A later notebook may have settled a claim, as an adaptive attack settles a stock attack's.
    latest = {c["claim"]: c for page in pages.values() for c in page.get("claims", [])}
    settings = defaultdict(list)
    for name, page in pages.items():
        if page.get("setting"):
            settings[page["setting"]].append(name)
    return render(
        Path(__file__).with_name("index.html"),
        title="ReiT: results",
        settings=settings,
        sections=[_section(name, files.get(name), page) for name, page in pages.items()],
        latest=latest,
        scrolling=SCROLLING,
        summary_box=summary_box,
        badge=badge,
    )


def _section(name: str, file: Path | None, page: Page) -> dict[str, Any]:
    """A notebook's part of the index. Its `lead` and its `blocks` are HTML."""
    notebook = file.with_suffix(".ipynb") if file else PAPER_NOTEBOOKS / f"{name}.ipynb"
    summary = page.get("summary", {})
    return {
        "name": name,
        "file": file and file.name,
        "title": _title(_cells(notebook)) or name,
        "answer": page.get("problem") or summary.get("Answer"),
        "lead": page.get("lead", []),
        "claims": page.get("claims", []),
        "blocks": [summary_box(summary)] * bool(summary) + page["blocks"],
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
