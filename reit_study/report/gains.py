"""Several methods under several attacks: their accuracies, and their gains over vanilla."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from reit_audit.attacks.table import ATTACKS
from reit_audit.auditing.sentences import NAMES, STANDINGS, clauses
from reit_audit.results import Estimate, Result
from reit_audit.verdicts import DISAPPEARS, SHRINKS, UNCONFIRMED, has_learned
from reit_study.report import plots, verdicts, wording
from reit_study.report.tables import show

Row = dict[str, Any]
_UNTRIED = Estimate(np.nan, np.nan, np.nan)  # is not plotted


def gains_by_seed(ours: Sequence[Result], baseline: Sequence[Result]) -> str:
    """Each training seed's gain in points, for one cell of a table."""
    gains = (100 * (a.accuracy - b.accuracy) for a, b in zip(ours, baseline, strict=True))
    return f"({', '.join(show(gain, '+.1f') for gain in gains)})"


class Gains:
    """`results` has a result for each training seed, by attack and method, "clean" among them.

    A method need not have met every attack. `labels` names the methods. `reported` holds the
    paper's accuracies by attack and method, and `same_model` says that they are for this model.
    """

    def __init__(
        self,
        results: Mapping[tuple[str, str], Sequence[Result]],
        labels: Mapping[str, str],
        classes: int,
        reported: Mapping[str, Mapping[str, float]] | None = None,
        same_model: bool = False,
    ) -> None:
        self.results, self.labels, self.reported = results, labels, reported or {}
        self.classes = classes
        self.attacks = list(dict.fromkeys(attack for attack, _ in results))
        self.rivals = [method for method in labels if method != "vanilla" and "vanilla" in labels]
        self.verdicts = {
            (attack, method): verdicts.judge(
                results[attack, method],
                results[attack, "vanilla"],
                clean=[*results["clean", method], *results["clean", "vanilla"]],
                classes=classes,
                reported=self.reported_gain(attack, method),
                adaptive=self._adaptive_gain(attack, method),
                same_model=same_model,
            )
            for attack in self.attacks
            for method in self.rivals
            if (attack, method) in results
        }

    @property
    def over(self) -> str:
        """What the gains' intervals count."""
        return next(iter(self.verdicts.values())).over

    def limits(self) -> str:
        """What goes under the table of gains."""
        return verdicts.limits(
            each for (attack, _), each in self.verdicts.items() if attack != "clean"
        )

    def _adaptive_gain(self, attack: str, method: str) -> Estimate | None:
        sides = [self.results.get(("query_adaptive", name), ()) for name in (method, "vanilla")]
        return verdicts.gain(*sides) if attack == "square" and all(sides) else None

    def reported_gain(self, attack: str, method: str) -> float | None:
        paper = self.reported.get(attack, {})
        return paper[method] - paper["vanilla"] if method in paper else None

    def rows_by_method(self) -> list[Row]:
        """A column for each attack, as in the paper, and a row for each method and source."""
        rows: dict[tuple[str, str], Row] = {}
        sizes: Row = {"method": "test images"}
        for (attack, method), seeds in self.results.items():
            cells = {"measured": verdicts.accuracy(*seeds).value}
            if method in self.reported.get(attack, {}):
                cells["reported"] = self.reported[attack][method]
            for source, value in cells.items():
                heading = {"method": self.labels[method], "source": source}
                rows.setdefault((method, source), heading)[ATTACKS[attack].label] = value
            sizes[ATTACKS[attack].label] = len(seeds[0].correct)
        order = list(self.labels)
        return [*(rows[key] for key in sorted(rows, key=lambda key: order.index(key[0]))), sizes]

    def accuracy_rows(self) -> list[Row]:
        rows = []
        for (attack, method), seeds in self.results.items():
            by_seed = [100 * result.accuracy for result in seeds]
            row = self._heading(attack, method, measured=verdicts.accuracy(*seeds))
            if len(seeds) > 1:
                row["seed_sd"] = float(np.std(by_seed, ddof=1))
            row["persistent"] = 100 * float(np.mean([r.persistent_accuracy for r in seeds]))
            if self.reported:
                row["reported"] = self.reported.get(attack, {}).get(method)
            rows.append(row)
        return rows

    def gain_rows(self) -> list[Row]:
        rows = []
        for (attack, method), verdict in self.verdicts.items():
            row = self._heading(attack, method, measured=verdict.gain)
            if len(seeds := self.results[attack, method]) > 1:
                row["by_seed"] = gains_by_seed(seeds, self.results[attack, "vanilla"])
            if self.reported:
                row["reported"] = self.reported_gain(attack, method)
            rows.append(row | {"verdict": None if attack == "clean" else str(verdict)})
        return rows

    def figure(self) -> Figure:
        figure, panel = plots.panels(height=2.2 + 0.4 * len(self.rivals))
        gains = {key: verdict.gain for key, verdict in self.verdicts.items()}
        series = {
            self.labels[method]: [gains.get((attack, method), _UNTRIED) for attack in self.attacks]
            for method in self.rivals
        }
        names = [ATTACKS[attack].label for attack in self.attacks]
        places = plots.dots(panel, names, series, first=1)  # the first colour is vanilla's
        if self.reported and "reit" in self.rivals:
            panel.plot(
                np.array([self.reported_gain(attack, "reit") for attack in self.attacks], float),
                places[self.labels["reit"]],
                "D",
                color="0.2",
                markerfacecolor="none",
                label="ReiT as reported (pretrained DeiT-T, CIFAR-10)",
            )
        panel.axvline(0, color="0.3", linewidth=0.8)
        panel.set(xlabel="gain over vanilla (points of accuracy)")
        plots.legend(figure)
        return figure

    def summary(self, method: str) -> str:
        """Where the method is ahead of vanilla, where it is behind, and where neither is clear."""
        label, clean = self.labels[method], self.verdicts["clean", method]
        sides = self.results["clean", method], self.results["clean", "vanilla"]
        if not all(has_learned(run.accuracy, self.classes) for side in sides for run in side):
            ours, base = (verdicts.accuracy(*side).value for side in sides)
            return (
                f"{label} is right on {ours:.0f}% of clean images and vanilla on {base:.0f}%, "
                "which is too little learning to judge a gain."
            )
        found = {
            NAMES.get(attack, ATTACKS[attack].label): verdict
            for (attack, rival), verdict in self.verdicts.items()
            if rival == method and attack != "clean"
        }
        standings = {
            f"{name} ({show(verdict.gain.value, '+.1f')})": (
                f"{STANDINGS[verdict.gain.standing]} vanilla under"
            )
            for name, verdict in found.items()
        }
        sentences = [f"{label} {clauses(standings)}."] if found else []
        for name, verdict in found.items():
            if verdict.finding == UNCONFIRMED:
                sentences.append(f"The gain under {name} may be a failure of that attack.")
            elif verdict.finding in (DISAPPEARS, SHRINKS):
                verb = "is " * (verdict.finding == SHRINKS)
                sentences.append(f"The gain under {name} {verb}{verdict.finding}.")
        sentences.append(
            f"On clean images, {label} changes accuracy by {wording.points(clean.gain)}."
        )
        return " ".join(sentences)

    def _heading(self, attack: str, method: str, measured: Estimate) -> Row:
        """The result comes early, where a phone shows it."""
        return {
            "attack": ATTACKS[attack].label,
            "method": self.labels[method],
            "measured": measured,
            "images": len(self.results[attack, method][0].correct),
        }
