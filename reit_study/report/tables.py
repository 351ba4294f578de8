"""One table as CSV, Markdown, LaTeX and HTML. Whatever its text holds stays text in each."""

import html
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import pandas as pd

from reit_core.evaluation.results import Estimate

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\ a bracket would open an argument
    "*": "{*}",
    "σ": r"$\sigma$",
    "ε": r"$\varepsilon$",
    "₁": "$_1$",
    "₂": "$_2$",
    "−": "$-$",
    "–": "--",
    "×": r"$\times$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "‖": r"$\|$",
    "·": r"$\cdot$",
}
_ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0308": '"',
    "\u0327": "c",
}


def latex_text(text: str) -> str:
    """ASCII that any LaTeX compiles. A character that it has no way to set shows its code."""

    def character(c: str) -> str:
        if c in _LATEX or " " <= c <= "~":
            return _LATEX.get(c, c)
        base, *marks = list(unicodedata.normalize("NFD", c))
        if base.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
            return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
        return f"(U+{ord(c):04X})"

    return "".join(map(character, " ".join(text.split())))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_|$~!]|(?<=\])\()", r"\\\1", html.escape(" ".join(text.split()), False))


def _csv_text(value: Any) -> Any:
    # A spreadsheet would run these as formulas.
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def show(value: Any, spec: str = ".1f") -> str:
    """A cell as people read it."""
    if isinstance(value, Estimate):
        return "{} [{}, {}]".format(*(show(part, spec) for part in value))
    if isinstance(value, float):
        return format(value, spec.replace(".", "z.", 1)).replace("-", "−")
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


@dataclass
class Table:
    rows: list[dict[str, Any]]
    caption: str
    formats: dict[str, str]  # by column, where one decimal will not do

    def cells(self) -> list[list[str]]:
        """The header, then the rows."""
        columns = list(dict.fromkeys(key for row in self.rows for key in row))
        body = [[show(r.get(c), self.formats.get(c, ".1f")) for c in columns] for r in self.rows]
        return [[column.replace("_", " ") for column in columns], *body]

    def csv(self, context: dict[str, str]) -> str:
        """Unrounded. An interval becomes the columns NAME_low and NAME_high."""
        flat = []
        for row in self.rows:
            cells: dict[str, Any] = {}
            for key, value in (row | {k: v for k, v in context.items() if k not in row}).items():
                if isinstance(value, Estimate):
                    cells |= zip((key, f"{key}_low", f"{key}_high"), value, strict=True)
                else:
                    cells[key] = _csv_text(value)
            flat.append(cells)
        return pd.DataFrame(flat).to_csv(index=False, lineterminator="\n", float_format="%.8g")

    def markdown(self) -> str:
        header, *body = ([markdown_text(cell) for cell in row] for row in self.cells())
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
        return "\n".join([*lines, "", markdown_text(self.caption), ""])

    def latex(self) -> str:
        header, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in self.cells())
        columns = "l" * len(self.cells()[0])
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table}\centering\small",
            rf"\caption{{{latex_text(self.caption)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body),
            *(r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""),
        ]
        return "\n".join(lines)

    def html(self) -> str:
        def line(tag: str, row: list[str]) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in row)
            return f"<tr>{''.join(cells)}</tr>"

        header, *body = self.cells()
        rows = "\n".join(line("td", row) for row in body)
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table><thead>{line('th', header)}</thead><tbody>\n{rows}\n</tbody></table>"
            f'<p class="caption"><small>{html.escape(self.caption)}</small></p></div>'
        )
