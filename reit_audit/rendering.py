"""Write HTML, LaTeX, Markdown and CSV, so that a user's text stays text in each of them."""

import html
import re
import unicodedata
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pylatexenc import latexencode

# What LaTeX sets with no package and its default fonts: Latin, Greek and the common signs.
_SETTABLE = {*range(0x180), *range(0x391, 0x3CA), *map(ord, "–—‘’“”…‰€←→−≤≥≠≈∞‖√")}
_SETTABLE -= set(map(ord, "«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų"))
_RULES = {
    code: latex
    for code, latex in latexencode.get_builtin_uni2latex_dict().items()
    if code in _SETTABLE
}
# After a row's \\ a bracket or a star would start an argument. pylatexenc lacks the others.
_RULES |= str.maketrans({"[": "{[}", "*": "{*}", "|": r"\textbar{}", "₁": "$_1$", "₂": "$_2$"})
_LATEX = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _RULES)],
    unknown_char_policy=lambda character: f"(U+{ord(character):04X})",
    unknown_char_warning=False,
)
_FLOAT = r"""% Needs \usepackage{booktabs,graphicx}.
\begin{table}\centering\small
\caption{CAPTION}\label{tab:LABEL}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
TABULAR}NOTES
\end{table}
"""


def latex_text(text: str) -> str:
    """ASCII that any LaTeX compiles. A character that it has no way to set shows its code."""
    return _LATEX.unicode_to_latex(one_line(text))


def latex_table(cells: pd.DataFrame, caption: str, name: str, notes: Sequence[str] = ()) -> str:
    """A table of text as a float, which shrinks to the line's width if it must."""
    tabular = cells.map(latex_text).rename(columns=latex_text).style.hide().to_latex(hrules=True)
    label = re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)
    parts = {"CAPTION": latex_text(caption), "LABEL": label, "TABULAR": tabular.strip()}
    below = (latex_text(note.replace("`", "")) for note in notes)
    parts["NOTES"] = "".join(
        f"\n\\par\\smallskip{{\\raggedright\\footnotesize {note}\\par}}" for note in below
    )
    return re.sub("|".join(parts), lambda word: parts[word[0]], _FLOAT)


def markdown_text(text: str) -> str:
    without_tags = html.escape(one_line(text), quote=False)
    return re.sub(r"([\\`*_|$~!]|(?<=\])\()", r"\\\1", without_tags)


def csv_text(value: Any) -> Any:
    """A leading apostrophe, where a spreadsheet would run the text as a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def one_line(text: str) -> str:
    visible = (" " if unicodedata.category(character) == "Cc" else character for character in text)
    return " ".join("".join(visible).split())


def render(template: Path, **values: Any) -> str:
    """A page from a template that extends page.html. Values are escaped unless marked safe."""
    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["sentence"] = _sentence
    return environment.get_template(template.name).render(values)


def _sentence(text: str) -> str:
    """Escaped, with `code` set as code and each interval kept on one line."""
    marked = re.sub(r"`(\w+)`", r"<code>\1</code>", escape(text))
    return re.sub(r"(\[[+−]?[\d.]+,) ", r"\1&nbsp;", marked)
