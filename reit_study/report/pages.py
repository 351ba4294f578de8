"""index.html and the rendered notebooks. Neither needs a network."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
from nbconvert import HTMLExporter

from reit_core.runtime.files import read_json
from reit_core.runtime.outputs import Outputs
from reit_study.report.explanations import explained, with_mathml, without_skipped
from reit_study.report.markup import SUMMARY_TAG, badge, summary_box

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

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>ReiT: results</title><link rel="icon" href="data:,">
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 3rem; border-bottom: 1px solid #ccc; line-height: 1.25 }
h2 small { font-weight: normal; font-size: 0.9rem }
h3 { margin: 2rem 0 0 }
.prose p, .prose ul { max-width: 46rem }
div, details { overflow-x: auto }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.6rem; text-align: left }
th { border-bottom: 1px solid #333; vertical-align: bottom }
tbody tr:nth-child(even) { background: #f4f4f4 }
img { max-width: 100% }
.lead img { width: 36rem }  /* so that it fits the first screen */
.caption, .files, details { color: #555 }
.caption { margin-bottom: 0 }
.files { margin: 0 0 1.5rem }
#claims tr { background: none }
#claims td { vertical-align: top; padding: 0.4rem 0.6rem; border-top: 1px solid #e4e4e4 }
#claims td:nth-child(3) { width: 15rem }
#claims tbody th { border: none; padding-top: 1.2rem }
@media (max-width: 40rem) {  /* a claim's three cells stand one above the other */
  #claims thead { display: none }
  #claims td { display: block; width: auto !important; padding: 0.15rem 0.6rem }
  #claims td + td { border: none }
}
</style>
<h1>ReiT: results</h1>
<p>ReiT adds a random token to each attention layer of an adversarially trained vision transformer.
<em>Vanilla</em> is the same training without the token, and a <em>gain</em> is ReiT's accuracy
minus vanilla's on the same images.</p>
"""
_HOW_TO_READ = """<p><em>Measured</em> numbers come from this folder's runs, except where they are
marked as shipped. <em>Reported</em> numbers are the paper's, for a pretrained DeiT-T after 40
epochs on CIFAR-10. A run with another model, data set or recipe cannot confirm or refute them.
Brackets and bands are 95% intervals, unless a caption says otherwise.</p>"""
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
    cells = {name: _cells(files[name].with_suffix(".ipynb")) for name in names}
    titles = {name: html.escape(_title(cells[name]) or name) for name in names}

    parts = [_HEAD, *_settings(pages), *_leads(pages), _HOW_TO_READ, _claims(pages, titles)]
    for name, page in pages.items():
        notebook = f'<small><a href="notebooks/{quote(files[name].name)}">notebook</a></small>'
        parts.append(f'<h2 id="{quote(name)}">{titles[name]} {notebook}</h2>')
        summary = summary_box(page["summary"]) if page.get("summary") else ""
        parts += explained([] if "problem" in page else cells[name], page["blocks"], summary)
    return "\n".join([*parts, "</html>\n"])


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


def _settings(pages: dict[str, Page]) -> Iterator[str]:
    """What was run. Notebooks that ran under other settings are named."""
    users = defaultdict(list)
    for name, page in pages.items():
        if page.get("setting"):
            users[page["setting"]].append(name)
    for setting, names in users.items():
        which = "This run" if len(users) == 1 else f"In {', '.join(names)}"
        yield summary_box({which: setting})


def _leads(pages: dict[str, Page]) -> Iterator[str]:
    """Each lead figure, under its notebook's answer."""
    for page in pages.values():
        if page.get("lead"):
            if answer := page["summary"].get("Answer"):
                yield summary_box({"The main finding": answer})
            yield from ('<div class="lead">', *page["lead"], "</div>")


def _claims(pages: dict[str, Page], titles: dict[str, str]) -> str:
    """Every verdict, under a link to the section that has its evidence."""
    rows = []
    for name, page in pages.items():
        rows.append(f'<tr><th colspan="3"><a href="#{quote(name)}">{titles[name]}</a></th></tr>')
        for claim in page.get("claims", []):
            measured = claim["evidence"].partition(". ")[0].partition("; ")[0]
            measured = measured.removeprefix("The gain is ").removesuffix(".")
            cells = [html.escape(claim["claim"]), badge(claim["verdict"]), html.escape(measured)]
            rows.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
        instead = page.get("problem") or page.get("summary", {}).get("Answer")
        if instead and not page.get("claims"):
            rows.append(f'<tr><td colspan="3">{html.escape(instead)}</td></tr>')
    header = "<thead><tr><th>claim</th><th>verdict</th><th>measured</th></tr></thead>"
    return f'<div><table id="claims">{header}<tbody>{"".join(rows)}</tbody></table></div>'
