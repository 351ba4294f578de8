"""What `audit` returns: the results, and their answer as text, a table and a page."""

import os
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from reit_audit.auditing import page
from reit_audit.auditing.sentences import ATTACKERS, Contest, without_baseline
from reit_audit.comparison import accuracy
from reit_audit.results import Estimate, Result
from reit_audit.verdicts import has_learned
from reit_core.runtime.outputs import Outputs

DEFENDED, BASELINE, NOISE = "defended", "baseline", "pixel noise"
ATTACKS = ("clean", *ATTACKERS)


@dataclass(repr=False, eq=False)
class AuditReport:
    """`results["defended"]["adaptive"]` is a `Result`, and so for "baseline" and "pixel noise"."""

    results: dict[str, dict[str, Result]]
    curve: pd.DataFrame  # accuracy by model, attack and budget of queries
    noise: float | None  # the deviation of the pixel noise, if there is a baseline
    classes: int
    title: str
    method: list[str]  # how the audit was run, in sentences

    @property
    def answer(self) -> str:
        """Whether the defence helps, against whom and at what cost, in a few sentences."""
        return " ".join(self._paragraphs)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each attacker: accuracies in percent, and the defence's gains in points.

        Beside each column NAME, NAME_low and NAME_high hold its 95% interval over images.
        """
        columns = {
            f"{name}{suffix}": [estimate[part] for estimate in column.values()]
            for name, column in (self._accuracies | self._gains).items()
            for part, suffix in enumerate(("", "_low", "_high"))
        }
        return pd.DataFrame(columns, pd.Index(ATTACKS, name="attack"))

    @property
    def warnings(self) -> list[str]:
        """The reasons to doubt a number, each with the models that it is about."""
        about: dict[str, dict[str, None]] = {}
        for model, results in self.results.items():
            for message in [*self._unlearned(model), *_warnings_of(results, *ATTACKS)]:
                about.setdefault(message, {})[model] = None
        return [f"{text} (Found for: {', '.join(models)}.)" for text, models in about.items()]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML page that needs no other file and no network."""
        path = Path(path)
        return Outputs(path.parent).write(path.name, page.document(self.title, self._repr_html_()))

    def _repr_html_(self) -> str:
        return page.article(
            self.title,
            self._paragraphs,
            self._accuracies,
            self._gains,
            self.curve,
            self.warnings,
            self.method,
        )

    def __repr__(self) -> str:
        table = self.table[[*self._accuracies, *self._gains]].rename_axis(None)
        parts = [
            textwrap.fill(self.answer, 100),
            table.to_string(float_format="{:z.1f}".format),
            *(textwrap.fill(f"Warning: {message}", 100) for message in self.warnings),
        ]
        return "\n\n".join(parts)

    @cached_property
    def _accuracies(self) -> dict[str, dict[str, Estimate]]:
        return {
            model: {attack: accuracy(results[attack]) for attack in ATTACKS}
            for model, results in self.results.items()
        }

    @cached_property
    def _gains(self) -> dict[str, dict[str, Estimate]]:
        rivals = {"gain": BASELINE, "gain over noise": NOISE}
        return {
            column: {attack: self._against(rival).gain(attack) for attack in ATTACKS}
            for column, rival in rivals.items()
            if rival in self.results
        }

    @cached_property
    def _paragraphs(self) -> list[str]:
        if BASELINE in self.results:
            contest = self._against(BASELINE)
            cost = f"{contest.clean_cost()} {self._against(NOISE).over_noise()}"
            paragraphs = [contest.headline(), contest.gains(), cost, contest.limits()]
        else:
            paragraphs = without_baseline(self.results[DEFENDED])
        # Every random model has a warning about stock Square, which the answer allows for.
        if any(
            self._unlearned(model) or _warnings_of(results, "query_adaptive", "adaptive")
            for model, results in self.results.items()
        ):
            paragraphs.insert(1, "Read the warnings before you rely on this.")
        return paragraphs

    def _against(self, rival: str) -> Contest:
        ours, theirs = (
            {attack: [self.results[model][attack]] for attack in ATTACKS}
            for model in (DEFENDED, rival)
        )
        return Contest("The defence", ours, theirs)

    def _unlearned(self, model: str) -> list[str]:
        if has_learned(self.results[model]["clean"].accuracy, self.classes):
            return []
        return [
            f"Clean accuracy is not far above chance ({1 / self.classes:.0%}), so there is little "
            "for an attack to take. Check the order of the classes, and that the model does its "
            "own normalising."
        ]


def _warnings_of(results: dict[str, Result], *attacks: str) -> list[str]:
    return [message for attack in attacks for message in results[attack].warnings]
