"""A notebook's prose as HTML, set between the tables and figures that it explains."""

import re

import mistune
from latex2mathml.converter import convert
from nbformat import NotebookNode

_markdown = mistune.create_markdown(escape=False, plugins=["table"])


def with_mathml(source: str) -> str:
    """Markdown with its equations in MathML, which needs no script and no network."""
    return re.sub(r"(\$\$?)([^$]+)\1", _mathml, source)


def without_skipped(cells: list[NotebookNode]) -> list[NotebookNode]:
    """Leave out prose that is tagged "optional", with its code, if that code showed nothing.

    Prose that is tagged "jupyter-only" says how to run the notebook, so no page has it.
    """
    sections: list[list[NotebookNode]] = []
    for cell in cells:
        if "jupyter-only" in cell.metadata.get("tags", []):
            continue
        if cell.cell_type == "markdown" or not sections:
            sections.append([])
        sections[-1].append(cell)
    return [
        cell
        for section in sections
        if "optional" not in section[0].metadata.get("tags", [])
        or any(each.get("outputs") for each in section)
        for cell in section
    ]


def explained(cells: list[NotebookNode], blocks: list[str], summary: str) -> list[str]:
    """The blocks in order, each after the prose that precedes its cell.

    The summary stands where the notebook's code begins.
    """
    parts, waiting = [], list(blocks)
    for cell in without_skipped(cells):
        if cell.cell_type == "markdown":
            parts.append(_prose(cell.source))
        elif summary:
            parts.append(summary)
            summary = ""
        for output in cell.get("outputs", []):
            shown = output.get("data", {}).get("text/html")
            if shown in waiting:
                end = waiting.index(shown) + 1
                if end < len(waiting) and waiting[end].startswith('<p class="files">'):
                    end += 1  # the links to a table's files, which the notebook does not show
                parts += waiting[:end]
                del waiting[:end]
    return [part for part in (*parts, summary, *waiting) if part]


def _prose(source: str) -> str:
    """Without the notebook's title, and with its other headings one level lower."""
    source = re.sub(r"\A# .*", "", source)
    text = str(_markdown(with_mathml(source)))
    text = re.sub(r"(</?h)([1-5])>", lambda tag: f"{tag[1]}{max(int(tag[2]) + 1, 3)}>", text)
    return text and f'<div class="prose">{text}</div>'


def _mathml(match: re.Match[str]) -> str:
    return convert(match[2], display="block" if match[1] == "$$" else "inline")
