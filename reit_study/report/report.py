"""A notebook's tables, figures and verdicts: shown in it, written out, and kept for index.html."""

import base64
import html
import io
import os
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure

from reit_core.runtime.files import write_atomically, write_json
from reit_core.runtime.progress import STATUS_VARIABLE, notice
from reit_study.report.tables import Table


class Report:
    """Captions end with the profile, data and model. Keyword arguments replace or add to those."""

    def __init__(self, name: str, describe: Callable[[], dict[str, str]], out: Path | None) -> None:
        self.name, self.describe = name, describe
        self.out = out if os.environ.get("RANK", "0") == "0" else None
        self.blocks: list[str] = []
        self.changed = ""  # the settings that differ from the profile

    def table(
        self,
        name: str,
        rows: Iterable[dict[str, Any]],
        caption: str,
        formats: dict[str, str] | None = None,
        **context: str,
    ) -> None:
        context = self._context(context)
        table = Table(list(rows), f"{caption} {_sentence(context)}", formats or {})
        self._write(f"tables/{name}.csv", table.csv(context))
        self._write(f"tables/{name}.md", table.markdown())
        self._write(f"tables/{name}.tex", table.latex())
        self._add(table.html())

    def figure(self, name: str, figure: Figure, caption: str, **context: str) -> None:
        about = _sentence(self._context(context))
        figure.supxlabel(textwrap.fill(about, 140), fontsize=7, color="0.35", parse_math=False)

        def rendered(kind: str, dpi: int, stamp: str) -> bytes:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=kind, dpi=dpi, metadata={stamp: None})
            return buffer.getvalue()

        picture = rendered("png", 160, "Software")
        self._write(f"figures/{name}.png", picture)
        if self.out is not None:
            self._write(f"figures/{name}.pdf", rendered("pdf", 300, "CreationDate"))
        plt.close(figure)
        display(Image(picture, width=825, metadata={"alt": caption}))  # Colab's Image has no alt=
        source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        self.blocks.append(f'<img alt="{html.escape(caption)}" src="{source}">')
        self._add(f'<p class="caption"><small>{html.escape(caption)}</small></p>')

    def verdict(self, claim: str, verdict: str, evidence: str) -> None:
        claim, verdict, evidence = map(html.escape, (claim, verdict, evidence))
        self._add(f'<p class="verdict">{claim}: <strong>{verdict}</strong>. {evidence}</p>')

    def settings(self, profile: str, departures: dict[str, tuple[Any, Any]]) -> None:
        """Name each setting that is not the profile's, here and in every caption."""
        values = {key: f"{key} = {_shown(ours)}" for key, (ours, _) in departures.items()}
        self.changed = "; ".join(values.values())
        both = [f"{values[key]} (for {_shown(usual)})" for key, (_, usual) in departures.items()]
        how = f"with {'; '.join(both)}" if both else "unchanged"
        self.note(f"Settings: the {profile} profile, {how}.")

    def note(self, text: str) -> None:
        self._add(f'<p class="note"><em>{html.escape(text)}</em></p>')

    def warn(self, text: str) -> None:
        """Tell the user at once, and keep it for the page."""
        notice(f"Warning: {text}")
        self.blocks.append(f'<p class="note"><strong>Warning:</strong> {html.escape(text)}</p>')

    def finish(self, summary: str, provenance: list[dict[str, Any]]) -> None:
        table = Table(provenance, "Where each result came from.", {}).html() if provenance else ""
        self._add(f"<details><summary>{html.escape(summary)}</summary>{table}</details>")
        if self.out is not None:
            write_json(self.out / "pages" / f"{self.name}.json", "page", {"blocks": self.blocks})
        if STATUS_VARIABLE in os.environ:
            notice(summary)

    def _context(self, given: dict[str, str]) -> dict[str, str]:
        # A notebook that names all three needs no data set loaded.
        context = {} if {"profile", "data", "model"} <= given.keys() else self.describe()
        return context | given | ({"changed": self.changed} if self.changed else {})

    def _add(self, block: str) -> None:
        self.blocks.append(block)
        display(HTML(block))

    def _write(self, name: str, content: bytes | str) -> None:
        if self.out is not None:
            write_atomically(self.out / name, content)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _sentence(context: dict[str, str]) -> str:
    return " ".join(f"{key.capitalize()}: {value}." for key, value in context.items())
