"""Small pieces of HTML. Their styles are inline, so that they look the same in Jupyter."""

from collections.abc import Mapping
from html import escape
from urllib.parse import quote

from reit_audit.verdicts import CONTRADICTED, LOWERS, MOSTLY_LOST, NO_GAIN, SUPPORTED, UNCONFIRMED

# Dark enough for white text. The word always stands beside the colour.
_COLOURS = {
    SUPPORTED: "#1b6e45",
    CONTRADICTED: "#b3261e",
    LOWERS: "#b3261e",
    UNCONFIRMED: "#8a5a00",
    NO_GAIN: "#8a5a00",
    MOSTLY_LOST: "#8a5a00",
}
_UNDECIDED = "#5f6368"
_FORMATS = {"csv": "CSV", "tex": "LaTeX", "md": "Markdown", "pdf": "PDF", "png": "PNG"}
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"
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


def files_line(stem: str, *suffixes: str) -> str:
    """Links from index.html to a table's or a figure's files."""
    links = (f'<a href="{quote(stem)}.{suffix}">{_FORMATS[suffix]}</a>' for suffix in suffixes)
    return f'<p class="files"><small>{" · ".join(links)}</small></p>'


def _colour(verdict: str) -> str:
    return next((_COLOURS[word] for word in _COLOURS if verdict.startswith(word)), _UNDECIDED)
