"""One table as CSV, Markdown, LaTeX and HTML."""

import html
import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

from reit_audit.rendering import csv_text, latex_table, markdown_text, one_line
from reit_audit.results import Estimate, number

_INTERVAL = re.compile(r"\[[+−]?[\d.]+, [+−]?[\d.]+\]")  # stays on one line
_SHORT_CELL = 14  # letters that stay on one line. A cell of twice as many keeps room to wrap.


def show(value: Any, spec: str = ".1f") -> str:
    """A cell as people read it."""
    if value is None:
        return ""
    if isinstance(value, Estimate):
        return format(value, spec)
    if value == 0 and spec.endswith("e"):
        return "0"
    if isinstance(value, float):
        return number(value, spec)
    return f"{value:,}" if type(value) is int else str(value)


@dataclass
class Table:
    rows: list[dict[str, Any]]
    caption: str
    formats: dict[str, str]  # by column, where one decimal will not do

    def frame(self) -> pd.DataFrame:
        """Headings and cells as people read them."""
        shown = [
            {column: show(value, self.formats.get(column, ".1f")) for column, value in row.items()}
            for row in self.rows
        ]
        return pd.DataFrame(shown).fillna("").rename(columns=lambda name: name.replace("_", " "))

    def csv(self, context: dict[str, str]) -> str:
        """Unrounded. An interval becomes the columns NAME_low and NAME_high."""
        frame = pd.DataFrame(map(_flat, self.rows))
        for key, value in context.items():
            frame[key] = frame[key].fillna(value) if key in frame else value
        frame = frame.map(csv_text).rename(columns=csv_text)
        return frame.to_csv(index=False, lineterminator="\n", float_format="%.8g")

    def markdown(self) -> str:
        frame = self.frame()
        header, *body = (list(map(markdown_text, row)) for row in (frame, *frame.to_numpy()))
        rule = ["---"] * len(header)
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
        return "\n".join([*lines, "", markdown_text(self.caption), ""])

    def latex(self, name: str = "table") -> str:
        return latex_table(self.frame(), self.caption, name)

    def html(self) -> str:
        table = self.frame().map(one_line).to_html(index=False, border=0, justify="left")
        table = re.sub(r"\s*<(t[dh])>([^<]*)", _styled_cell, table)
        table = _INTERVAL.sub(r'<span style="white-space:nowrap">\g<0></span>', table)
        caption = f'<p class="caption"><small>{html.escape(self.caption)}</small></p>'
        table = f'<div class="scrolls">{table}</div>'
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{caption}</div>'


def _styled_cell(match: re.Match[str]) -> str:
    tag, text = match.groups()
    style = "text-align:left"  # Jupyter's own style would set every cell to the right
    if tag == "td" and len(text) <= _SHORT_CELL:
        style += ";white-space:nowrap"
    elif tag == "td" and len(text) > 2 * _SHORT_CELL:
        style += ";min-width:12em"
    return f'<{tag} style="{style}">{text}'


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for key, value in row.items():
        cells |= value.columns(key) if isinstance(value, Estimate) else {key: value}
    return cells
