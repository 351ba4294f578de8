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

from reit_study.data.parts import printable
from reit_study.report.markup import files_line, picture, summary_box, verdict_line
from reit_study.report.pages import write_pages_under_papermill
from reit_study.report.tables import Table
from reit_study.resources import ANY_REQUEST, PAPER_NOTEBOOKS, planned_files
from reit_study.settings.run import STARTED_VARIABLE
from reit_study.settings.variables import is_in_batch
from reit_support.files import json_text
from reit_support.outputs import Outputs
from reit_support.progress import PREFIX_VARIABLE, is_first_rank, notice

HEADING_INCHES = 0.22
FOOTER_LETTERS_PER_INCH = 18.7
SHOWN_DPI = 110


class Report:
    """Captions end with the profile, data and model. Keyword arguments replace or add to those."""

    def __init__(self, name: str, describe: Callable[[], dict[str, str]], out: Path | None) -> None:
        self.name, self.describe = name, describe
        self.outputs = None
        if out is not None and is_first_rank():
            began = os.environ.get(STARTED_VARIABLE)
            self.outputs = Outputs(out, float(began) if began else None)
            script = PAPER_NOTEBOOKS / f"{name}.py"
            code = script.read_text("utf-8") if script.exists() else ""
            self.outputs.check(*planned_files(name, code))
        self.blocks: list[str] = []
        self.lead: list[str] = []  # the blocks that open index.html
        self.changed = ""  # the settings that differ from the profile
        self.claims: list[dict[str, str]] = []
        self.summary: dict[str, str] = {}
        self.setting = ""  # the model and the data in words, if the notebook trains one
        self._opening: Any = None
        self._room: list[Any] = []

    def opening(self, paper: str, here: str) -> None:
        """What the paper says and what is run here, with room for the `answer`."""
        self.summary = {"The paper": paper, "Here": here, "Answer": "The last cell fills this in."}
        self._opening = display(HTML(summary_box(self.summary)), display_id=True)

    def answer(self, text: str) -> None:
        """The conclusion. It is shown here, and in the opening."""
        self.summary["Answer"] = text
        if self._opening is not None:
            self._opening.update(HTML(summary_box(self.summary)))
        display(HTML(summary_box({"Answer": text})))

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
        self.write(f"tables/{name}.csv", table.csv(context))
        self.write(f"tables/{name}.md", table.markdown())
        self.write(f"tables/{name}.tex", table.latex(name))
        self._add(table.html())
        self.blocks.append(files_line(f"tables/{name}", "csv", "tex", "md"))

    def figure(self, name: str, figure: Figure, caption: str, **context: str) -> None:
        outputs, blocks = self._drawn(name, figure, caption, context)
        display(*outputs)
        self.blocks += blocks

    def room_for_the_lead(self) -> None:
        """Keep this place in the notebook for the `lead_figure`."""
        waiting = HTML("<p><em>The main figure appears here once it is computed.</em></p>")
        self._room = [display(output, display_id=True) for output in (waiting, HTML(""))]

    def lead_figure(self, name: str, figure: Figure, caption: str, **context: str) -> None:
        """A figure for the top of index.html, and for the room that the notebook has kept."""
        outputs, self.lead = self._drawn(name, figure, caption, context)
        if not any(self._room):
            display(*outputs)
            return
        for place, output in zip(self._room, outputs, strict=True):
            place.update(output)

    def _drawn(
        self, name: str, figure: Figure, caption: str, context: dict[str, str]
    ) -> tuple[list[Any], list[str]]:
        """Write a figure's files. Return its outputs for a notebook, and its blocks for a page."""
        context = self._context(context)
        if heading := [context.pop(key) for key in ("data", "model") if key in context]:
            _add_heading(figure, heading)
        about = _sentence(context)
        footer = textwrap.fill(about, round(FOOTER_LETTERS_PER_INCH * figure.get_figwidth()))
        figure.supxlabel(footer, fontsize=7, color="0.35", parse_math=False)

        def rendered(kind: str, dpi: int, stamp: str) -> bytes:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=kind, dpi=dpi, metadata={stamp: None})
            return buffer.getvalue()

        png = rendered("png", 160, "Software")
        self.write(f"figures/{name}.png", png)
        if self.outputs is not None:
            self.write(f"figures/{name}.pdf", rendered("pdf", 300, "CreationDate"))
        plt.close(figure)
        width = round(SHOWN_DPI * figure.get_figwidth())
        about_it = {"alt": caption, "file": f"figures/{name}.png"}  # Colab's Image has no alt=
        image = Image(png, width=width, metadata=about_it)
        tag = picture(base64.b64encode(png).decode(), caption, about_it["file"])
        below = f'<p class="caption"><small>{html.escape(caption)}</small></p>'
        return [image, HTML(below)], [tag, below, files_line(f"figures/{name}", "pdf", "png")]

    def verdict(self, claim: str, verdict: str, evidence: str) -> None:
        self.claims.append({"claim": claim, "verdict": verdict, "evidence": evidence})
        self._add(verdict_line(claim, verdict, evidence))

    def settings(self, profile: str, departures: dict[str, tuple[Any, Any]]) -> None:
        """Name each setting that is not the profile's, here and in every caption."""
        values = {key: f"{key} = {_shown(ours)}" for key, (ours, _) in departures.items()}
        self.changed = "; ".join(values.values())
        both = [
            f"{values[key]} (instead of {_shown(usual)})" for key, (_, usual) in departures.items()
        ]
        how = f"with {'; '.join(both)}" if both else "unchanged"
        self.note(printable(f"Settings: the {profile} profile, {how}."))

    def note(self, text: str) -> None:
        self._add(f'<p class="note"><em>{html.escape(text)}</em></p>')

    def warn(self, text: str) -> None:
        """Tell the user at once, and keep it for the page."""
        notice(f"Warning: {text}")
        self.blocks.append(f'<p class="note"><strong>Warning:</strong> {html.escape(text)}</p>')

    def finish(self, summary: str, provenance: list[dict[str, Any]]) -> None:
        table = Table(provenance, "Where each result came from.", {}).html() if provenance else ""
        self._add(f"<details><summary>{html.escape(summary)}</summary>{table}</details>")
        keys = "blocks", "lead", "claims", "summary", "setting"
        page = json_text("page", {key: getattr(self, key) for key in keys})
        self.write(f"pages/{self.name}.json", page, ANY_REQUEST)
        if PREFIX_VARIABLE in os.environ:
            notice(summary)
        elif self.outputs is not None and is_in_batch():  # `reit reproduce` writes them itself
            write_pages_under_papermill(self.outputs, self.name)

    def write(self, name: str, content: bytes | str, request: str | None = None) -> None:
        """A file under `out`, by the rule of `Outputs`."""
        if self.outputs is not None:
            self.outputs.write(name, content, request)

    def _context(self, given: dict[str, str]) -> dict[str, str]:
        # A notebook that names all three needs no data set loaded.
        context = {} if {"profile", "data", "model"} <= given.keys() else self.describe()
        context = context | given | {"changed": given.get("changed", self.changed)}
        return {key: printable(value) for key, value in context.items() if value}

    def _add(self, block: str) -> None:
        self.blocks.append(block)
        display(HTML(block))


def _add_heading(figure: Figure, words: list[str]) -> None:
    """Say what a figure is of in a new strip at its top, since figures get copied out of pages."""
    height = figure.get_figheight()
    figure.set_figheight(height + HEADING_INCHES)
    below = (0, 0, 1, height / figure.get_figheight())
    engine: Any = figure.get_layout_engine()
    if engine is not None:
        engine.set(rect=below)
    for legend in figure.legends:
        legend.borderaxespad += 72 * HEADING_INCHES / legend.prop.get_size_in_points()
    figure.text(0.01, below[3], " · ".join(words), va="bottom", weight="bold", parse_math=False)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _sentence(context: dict[str, str]) -> str:
    return " ".join(f"{key.capitalize()}: {value}." for key, value in context.items())
