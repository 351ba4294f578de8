"""index.html and the rendered notebooks. Neither needs a network."""

import html
import re
from pathlib import Path
from urllib.parse import quote

import nbformat
from latex2mathml.converter import convert
from nbconvert import HTMLExporter

from reit_core.runtime.files import read_json, write_atomically
from reit_study.settings.profiles import NOTEBOOKS

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>ReiT: results</title><link rel="icon" href="data:,">
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 3rem; border-bottom: 1px solid #ccc }
h2 small { font-weight: normal; font-size: 0.9rem }
div, details { overflow-x: auto }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.7rem; white-space: nowrap }
th { border-bottom: 1px solid #333 }
tbody tr:nth-child(even) { background: #f4f4f4 }
img { max-width: 100% }
.caption, details { color: #555 }
.verdict { border-left: 4px solid #0072B2; background: #f0f6fa; padding: 0.5rem 0.8rem }
</style>
<h1>ReiT: results</h1>
<p>Measured numbers come from this folder's runs, and each section names its settings. Reported
numbers are the paper's, for a pretrained DeiT-T on CIFAR-10; a run on a smaller model or other data
cannot confirm or refute them.
Brackets and bands are 95% intervals, unless a caption says otherwise.</p>
"""


def render_notebook(path: Path) -> None:
    """Write the notebook as HTML beside it, with equations in MathML in place of MathJax."""
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"(\$\$?)([^$]+)\1", _mathml, cell.source)
    exporter = HTMLExporter(exclude_input_prompt=True, exclude_output_prompt=True)
    page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": path.stem}})
    page = re.sub(r"<script\b.*?</script>", "", page, flags=re.DOTALL)
    write_atomically(path.with_suffix(".html"), page)


def _mathml(match: re.Match[str]) -> str:
    return convert(match[2], display="block" if match[1] == "$$" else "inline")


def write_index(out: Path) -> Path:
    """One page of all that the notebooks under `out` found, the paper's before the user's own."""
    files = {path.stem: path for path in sorted(out.glob("notebooks/*.ipynb"))}
    files |= {path.stem: path for path in sorted(out.glob("notebooks/*.html"))}
    links, sections = [], []
    for name in dict.fromkeys([*(name for name in NOTEBOOKS if name in files), *files]):
        title, anchor = html.escape(name), quote(name)
        links.append(f'<a href="#{anchor}">{title}</a>')
        notebook = f'<small><a href="notebooks/{quote(files[name].name)}">notebook</a></small>'
        sections += [f'<h2 id="{anchor}">{title} {notebook}</h2>', *_blocks(out, name)]
    navigation = f"<nav>{' · '.join(links)}</nav>"
    write_atomically(out / "index.html", "\n".join([_HEAD, navigation, *sections, "</html>\n"]))
    return out / "index.html"


def _blocks(out: Path, name: str) -> list[str]:
    try:
        return read_json(out / "pages" / f"{name}.json", "page")["blocks"]
    except FileNotFoundError:
        return [f"<p>{html.escape(name)} did not finish. Its notebook shows where.</p>"]
    except ValueError:
        return [f"<p>The page of {html.escape(name)} cannot be read. Run that notebook again.</p>"]
