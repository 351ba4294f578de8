"""An audit as HTML, for a notebook or a file. It holds its own style and picture, and no script."""

import base64
import re
from collections.abc import Sequence
from html import escape

import pandas as pd

from reit_audit.auditing.queries import query_figure, rendered

_HEADINGS = {"gain": "over the baseline", "gain over noise": "over pixel noise"}
# Every rule is under .reit-audit, so that it leaves the rest of a notebook alone.
_STYLE = """
.reit-audit { max-width: 44em; font: 16px/1.5 system-ui, sans-serif; overflow-wrap: break-word; }
.reit-audit h1 { font-size: 1.35em; line-height: 1.25; }
.reit-audit h2 { font-size: 1.1em; margin: 1.6em 0 0.3em; }
.reit-audit p { margin: 0.6em 0; text-align: left; }
.reit-audit ul { padding-left: 1.2em; }
.reit-audit .answer { background: #0072b217; padding: 0.4em 1em; border-radius: 0.4em; }
.reit-audit .answer p:first-child { font-weight: 600; }
.reit-audit table { width: 100%; border-collapse: collapse; font-size: 0.9em; line-height: 1.3; }
.reit-audit th, .reit-audit td { padding: 0.4em 0.25em; border-bottom: 1px solid #8885; }
.reit-audit td, .reit-audit thead th { text-align: right; font-variant-numeric: tabular-nums; }
.reit-audit tbody th { text-align: left; font-weight: normal; }
.reit-audit td small { display: block; font-size: 0.8em; opacity: 0.7; white-space: nowrap; }
.reit-audit img { display: block; width: 100%; max-width: 34em; }
"""


def document(title: str, body: str) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title></head>\n"
        f'<body style="max-width:44em;margin:0 auto;padding:0.5em 1em">{body}</body></html>\n'
    )


def article(
    title: str,
    caption: str,
    answer: tuple[str, list[str], list[str]],
    accuracies: pd.DataFrame,
    gains: pd.DataFrame,
    curve: pd.DataFrame,
    warnings: Sequence[str],
    method: Sequence[str],
) -> str:
    headline, lines, closing = answer
    ending = "".join(f"<p>{_text(each)}</p>" for each in closing)
    parts = [
        f"<style>{_STYLE}</style>",
        f"<h1>{escape(title)}</h1>",
        f"<p><small>{escape(caption)}</small></p>",
        f'<div class="answer"><p>{_text(headline)}</p>{_list(lines)}{ending}</div>',
        f"<h2>Warnings</h2>{_list(warnings)}" if warnings else "",
        "<h2>Accuracy (%)</h2><p>Brackets hold a 95% interval over images.</p>",
        _table(accuracies),
    ]
    if not gains.empty:
        parts += [
            "<h2>The defence's gain (points)</h2><p>A gain is statistically significant if its "
            "interval lies above 0. The models meet the same images, so it is "
            "known better than either accuracy.</p>",
            _table(gains.rename(columns=_HEADINGS)),
        ]
    parts += [
        "<h2>Accuracy against queries</h2><p>Each budget is a run of its own. A dashed line far "
        "above the solid one of its colour means that stock Square is misled. A solid line that "
        "is still falling means that more queries would lower it further.</p>",
        _picture(curve),
        f"<h2>How it was measured</h2>{_list(method)}",
    ]
    return '<div class="reit-audit tex2jax_ignore mathjax_ignore">{}</div>'.format("\n".join(parts))


def _text(sentence: str) -> str:
    """Escaped, with `code` set as code and each interval kept on one line."""
    marked = re.sub(r"`(\w+)`", r"<code>\1</code>", escape(sentence))
    return re.sub(r"(\[[+−][\d.]+,) ", r"\1&nbsp;", marked)


def _list(sentences: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{_text(sentence)}</li>' for sentence in sentences)}</ul>"


def _table(cells: pd.DataFrame) -> str:
    return cells.replace(r" (\[.*)", r"<small>\1</small>", regex=True).to_html(
        escape=False, border=0
    )


def _picture(curve: pd.DataFrame) -> str:
    picture = base64.b64encode(rendered(query_figure(curve), "png")).decode()
    source = f"data:image/png;base64,{picture}"
    return f'<img alt="The accuracy of each model against the number of queries" src="{source}">'
