"""What `audit` returns: the results, and their answer as text, tables, a figure and a page."""

import base64
import io
import os
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from reit_audit.auditing.figure import audit_figure, rendered
from reit_audit.auditing.sentences import NET_GAIN, Contest, alone, radius
from reit_audit.comparison import abstentions, accuracy, wrong_answers
from reit_audit.rendering import csv_text, latex_table, render
from reit_audit.results import Estimate, Result
from reit_audit.verdicts import has_learned
from reit_support.outputs import Outputs

DEFENDED, BASELINE, NOISE = "defended", "baseline", "pixel noise"
ROWS = {
    "clean": "No attack",
    "square": "Stock Square",
    "label_adaptive": "Adaptive label-only",
    "query_adaptive": "Adaptive black-box",
    "adaptive": "Adaptive white-box",
}
NO_DEFENCE = (
    "No defence is active: the defended model gives exactly the baseline's outputs, on the clean "
    "and on the attacked images. So there is no verdict."
)
_HOW_TO_ACTIVATE = (
    "Check that you gave the right two models, and that the defence also acts at inference. Any "
    "difference between their columns comes from the attacks."
)


@dataclass(repr=False, eq=False)
class AuditReport:
    """`results["defended"]["adaptive"]` is a `Result`, and so for "baseline" and "pixel noise"."""

    results: dict[str, dict[str, Result]]
    curve: pd.DataFrame  # accuracy by model, attack and budget of queries
    noise: float | None  # the deviation of the pixel noise, if there is a baseline
    classes: int
    title: str
    method: list[str]  # how the audit was run, in sentences
    about: dict[str, str | float]  # the models' and the data's names, the bound and the budgets
    labels: dict[str, str]  # of the attacks
    names: dict[str, str]  # what the user calls the models, where they have said
    is_active: bool = True  # false if the defended model gives the baseline's outputs exactly
    clean: tuple[Tensor, Tensor] | None = None  # the images and labels, with keep_images=True

    @property
    def answer(self) -> str:
        """Whether the defence helps, then a line for each attacker, then the limits."""
        headline, lines, closing = self._answer
        return "\n".join([headline, *(f"- {line}" for line in lines), *closing])

    @property
    def table(self) -> pd.DataFrame:
        """A row for each attacker: accuracies in percent, and the defence's gains in points.

        Beside each column NAME, NAME_low and NAME_high hold its 95% interval over images. If
        the defence abstains, there are also the shares "abstained" and "wrong", and gains are net.
        """
        columns = {
            f"{name}{suffix}": [estimate[part] for estimate in column.values()]
            for name, column in (self._shares | self._gains).items()
            for part, suffix in enumerate(("", "_low", "_high"))
        }
        return pd.DataFrame(columns, pd.Index(self._attacks, name="attack"))

    @property
    def caption(self) -> str:
        """The models, the data and the bound, which every table and figure names."""
        about, eps = self.about, float(self.about["eps"])
        roles = {"defended": "Defended model", "baseline": "Baseline", "stand_in": "Stand-in"}
        models = [
            f"{roles[key]}: {about[f'{key}_model']}." for key in roles if f"{key}_model" in about
        ]
        bound = radius(eps, str(about["norm"]))
        return (
            f"{' '.join(models)} Data: {about['data']}, {about['images']:,} images. ε = {bound}, "
            f"with {about['queries']:,} queries and {about['steps']:,} gradient steps."
        )

    @property
    def warnings(self) -> list[str]:
        """The reasons to doubt a number. Each is given once, with the models that it is about."""
        found: dict[str, dict[str, None]] = {}
        for model, results in self.results.items():
            texts = (text for result in results.values() for text in result.warnings)
            for text in (*self._unlearned(model), *texts):
                found.setdefault(text, {})[self.names.get(model, model)] = None
        return [f"{text} (Found for: {', '.join(models)}.)" for text, models in found.items()]

    def figure(self) -> Figure:
        """Each model's result under each attack, and against the number of queries."""
        quantity, measure = ("wrong", wrong_answers) if self._abstains else ("accuracy", accuracy)
        headings = self._headings
        estimates = {
            headings[model]: {self._rows[name]: measure(results[name]) for name in self._attacks}
            for model, results in self.results.items()
        }
        return audit_figure(estimates, self.curve, quantity)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the file that the suffix names. An earlier audit's file is kept in `earlier/`.

        .csv and .tex are the table, .pdf is the figure, and .npz has the attacked images.
        .html is one page that needs no other file and no network.
        """
        path = Path(path)
        return Outputs(path.parent).write(path.name, self.content(path.name))

    def content(self, name: str) -> bytes | str:
        """What `save` writes into a file of this name."""
        match Path(name).suffix.lower():
            case ".csv":
                about = self.about | {"warnings": " ".join(self._cautions)}
                about = {key: csv_text(value) for key, value in about.items()}
                table = self.table.rename(index=csv_text).assign(**about)
                return table.to_csv(float_format="%.8g", lineterminator="\n")
            case ".tex":
                return self._latex(Path(name).stem)
            case ".pdf":
                return rendered(self.figure(), "pdf")
            case ".npz":
                return self._images()
            case ".html" | ".htm":
                return self._html(in_notebook=False)
        raise ValueError(
            f"Cannot save {name}: give .html, .csv, .tex, .pdf or .npz. For another kind of "
            "picture, use report.figure().savefig."
        )

    def _repr_html_(self) -> str:
        return self._html(in_notebook=True)

    def _html(self, in_notebook: bool) -> str:
        headline, lines, closing = self._answer
        return render(
            Path(__file__).with_name("audit.html"),
            in_notebook=in_notebook,
            title=self.title,
            caption=self.caption,
            headline=headline,
            lines=lines,
            closing=closing,
            warnings=self.warnings,
            abstains=self._abstains,
            accuracies=self._cells(self._shares, ".1f"),
            gains=self._cells(self._gains, "+.1f"),
            picture=base64.b64encode(rendered(self.figure(), "png")).decode(),
            method=self.method,
        )

    def __repr__(self) -> str:
        table = self.table[[*self._shares, *self._gains]].rename_axis(None)
        answer = (
            textwrap.fill(line, 100, subsequent_indent="  " if line.startswith("- ") else "")
            for line in self.answer.splitlines()
        )
        parts = [
            "\n".join(answer),
            table.to_string(float_format="{:z.1f}".format),
            *(textwrap.fill(f"Warning: {message}", 100) for message in self.warnings),
        ]
        return "\n\n".join(parts)

    def _latex(self, name: str) -> str:
        cells = pd.concat(
            [self._cells(self._shares, ".1f"), self._cells(self._gains, "+.1f")], axis=1
        )
        what = "Accuracy (%), and the defence's gain (points)" if self._gains else "Accuracy (%)"
        caption = f"{what}, with 95% intervals over images. {self.caption}"
        if self._abstains and self._gains:
            caption += f" {NET_GAIN}"
        # Each interval stands below its value, so that the table fits a line.
        values, intervals = (cells.map(lambda cell, n=n: cell.split(" ", 1)[n]) for n in (0, 1))
        both = pd.concat([values, intervals.rename(index=lambda _: "")])
        cells = both.iloc[np.arange(len(both)).reshape(2, -1).T.flatten()]
        cells = cells.reset_index(names="attack", allow_duplicates=True)
        return latex_table(cells, caption, name, [f"Warning: {text}" for text in self._cautions])

    def _images(self) -> bytes:
        if self.clean is None:
            raise ValueError("This audit kept no images. Run it with keep_images=True.")
        arrays = dict(zip(("clean", "labels"), self.clean, strict=True))
        for model, results in self.results.items():
            for attack in self._attacks[1:]:
                arrays[f"{model.replace(' ', '_')}_{attack}"] = results[attack].adversarial.float()
        file = io.BytesIO()
        saved: dict[str, Any] = {name: array.cpu().numpy() for name, array in arrays.items()}
        np.savez_compressed(file, **saved)
        return file.getvalue()

    def _cells(self, columns: dict[str, dict[str, Estimate]], spec: str) -> pd.DataFrame:
        """The estimates as people read them."""
        rows = [
            [format(each[attack], spec) for each in columns.values()] for attack in self._attacks
        ]
        headings = [self._headings.get(name, name) for name in columns]
        return pd.DataFrame(rows, list(self._rows.values()), headings)

    @cached_property
    def _attacks(self) -> list[str]:
        return list(self.results[DEFENDED])

    @cached_property
    def _rows(self) -> dict[str, str]:
        return {attack: ROWS.get(attack, self.labels[attack]) for attack in self._attacks}

    @cached_property
    def _headings(self) -> dict[str, str]:
        """Two models of one name keep their roles."""
        headings = {model: self.names.get(model, model) for model in self.results}
        is_ambiguous = len(set(headings.values())) < len(headings)
        return {model: model for model in self.results} if is_ambiguous else headings

    @cached_property
    def _abstains(self) -> bool:
        return self.results[DEFENDED]["clean"].abstained is not None

    @cached_property
    def _cautions(self) -> list[str]:
        """What must travel with the table."""
        return self.warnings if self.is_active else [NO_DEFENCE, *self.warnings]

    @cached_property
    def _shares(self) -> dict[str, dict[str, Estimate]]:
        columns = {}
        for model, results in self.results.items():
            measures = {model: accuracy}
            if model == DEFENDED and self._abstains:
                measures |= {"abstained": abstentions, "wrong": wrong_answers}
            for column, measure in measures.items():
                columns[column] = {attack: measure(results[attack]) for attack in self._attacks}
        return columns

    @cached_property
    def _gains(self) -> dict[str, dict[str, Estimate]]:
        rivals = {"gain": BASELINE, "gain over noise": NOISE}
        return {
            column: {attack: self._against(rival).gain(attack) for attack in self._attacks}
            for column, rival in rivals.items()
            if rival in self.results
        }

    @cached_property
    def _answer(self) -> tuple[str, list[str], list[str]]:
        """A headline, a line for each attacker, and closing sentences."""
        if not self.is_active:
            return NO_DEFENCE, alone(self.results[BASELINE], self.labels)[1], [_HOW_TO_ACTIVATE]
        if BASELINE in self.results:
            contest = self._against(BASELINE)
            headline = contest.headline()
            lines = [contest.line(attack, self.labels[attack]) for attack in self._attacks]
            closing = [NET_GAIN] * self._abstains
            closing += [contest.over_control(self._side(NOISE)), contest.limits()]
        else:
            headline, lines, closing = alone(self.results[DEFENDED], self.labels)
        # Every random model has a warning about stock Square, which the answer allows for.
        if any(
            self._unlearned(model)
            or results["query_adaptive"].warnings
            or results["adaptive"].warnings
            for model, results in self.results.items()
        ):
            headline += " Read the warnings before you rely on this."
        return headline, lines, closing

    def _side(self, model: str) -> dict[str, list[Result]]:
        return {attack: [self.results[model][attack]] for attack in self._attacks}

    def _against(self, rival: str) -> Contest:
        return Contest("The defence", self._side(DEFENDED), self._side(rival))

    def _unlearned(self, model: str) -> list[str]:
        if has_learned(self.results[model]["clean"].accuracy, self.classes):
            return []
        return [
            f"Clean accuracy is not far above chance ({1 / self.classes:.0%}), so there is little "
            "for an attack to take. Check the order of the classes, and that the model does its "
            "own normalising."
        ]
