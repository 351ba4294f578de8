"""Small pieces of HTML. Their styles are inline, so that they look the same in Jupyter."""

from collections.abc import Mapping
from html import escape
from urllib.parse import quote

from reit_audit.verdicts import (
    CONTRADICTED,
    DISAPPEARS,
    LOWERS,
    MOSTLY_LOST,
    SUPPORTED,
    UNCONFIRMED,
)

# Dark enough for white text. The word always stands beside the colour.
_COLOURS = {
    SUPPORTED: "#1b6e45",
    CONTRADICTED: "#b3261e",
    LOWERS: "#b3261e",
    UNCONFIRMED: "#8a5a00",
    DISAPPEARS: "#8a5a00",
    MOSTLY_LOST: "#8a5a00",
}
_UNDECIDED = "#5f6368"
_FORMATS = {"csv": "CSV", "tex": "LaTeX", "md": "Markdown", "pdf": "PDF", "png": "PNG"}
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"
# Shadows at the edges of a table that is wider than the screen show that it scrolls.
SCROLLING = """.scrolls { overflow-x: auto; background:
  linear-gradient(90deg, #fff 40%, #fff0) left / 3em 100% no-repeat local,
  linear-gradient(270deg, #fff 40%, #fff0) right / 3em 100% no-repeat local,
  linear-gradient(90deg, #0007, #0000) left / 1.2em 100% no-repeat scroll,
  linear-gradient(270deg, #0007, #0000) right / 1.2em 100% no-repeat scroll }
.scrolls tbody tr { background: none !important }
.scrolls tbody tr:nth-child(even) { background: #0000000b !important }"""
SUMMARY_TAG = f'<div class="summary {_NO_FORMULAS}"'


def badge(verdict: str) -> str:
    style = f"background:{_colour(verdict)};color:white;padding:0.1em 0.5em;border-radius:0.3em"
    return f'<strong style="{style};display:inline-block">{escape(verdict)}</strong>'


def verdict_line(claim: str, verdict: str, evidence: str) -> str:
    style = f"border-left:4px solid {_colour(verdict)};padding:0.3em 0.8em"
    text = f"Claim: {escape(claim)}. {badge(verdict)} {escape(evidence)}"
    return f'<p class="verdict" style="{style}">{text}</p>'


def summary_box(paragraphs: Mapping[str, str]) -> str:
    style = "background:rgba(0,114,178,0.09);padding:0.5em 1em;margin:0.5em 0;border-radius:0.4em"
    lines = (
        f'<p style="margin:0.4em 0"><strong>{escape(heading)}.</strong> {escape(text)}</p>'
        for heading, text in paragraphs.items()
    )
    return f'{SUMMARY_TAG} style="{style}">{"".join(lines)}</div>'


def picture(base64_png: str, alt: str, file: str) -> str:
    """A tap opens the `file`, at full size."""
    image = f'<img alt="{escape(alt)}" src="data:image/png;base64,{base64_png.strip()}">'
    return f'<a href="{quote(file)}">{image}</a>'


def files_line(stem: str, *suffixes: str) -> str:
    """Links from index.html to a table's or a figure's files."""
    links = (f'<a href="{quote(stem)}.{suffix}">{_FORMATS[suffix]}</a>' for suffix in suffixes)
    return f'<p class="files"><small>{" · ".join(links)}</small></p>'


def _colour(verdict: str) -> str:
    return next((_COLOURS[word] for word in _COLOURS if verdict.startswith(word)), _UNDECIDED)
