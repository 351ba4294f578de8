"""Stock Square by its budget of queries, and the budget that comes nearest to the paper's table."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from reit_audit.comparison import accuracy, paired_gain
from reit_audit.results import Result
from reit_study.report import plots, wording
from reit_study.report.tables import show
from reit_study.settings.fields import METHOD_LABELS


class SquareCurve:
    """`results` has a result for each budget, by method. `pgd` is vanilla's under PGD-20.

    `reported` holds the paper's accuracies by attack and method, and may be empty.
    """

    def __init__(
        self,
        budgets: Sequence[int],
        results: Mapping[str, Sequence[Result]],
        pgd: Result,
        reported: Mapping[str, Mapping[str, float]],
    ) -> None:
        self.budgets, self.reported = budgets, reported
        self.images = min(len(pgd.correct), len(results["vanilla"][0].correct))
        self.pgd = pgd.head(self.images)
        cut = {name: [run.head(self.images) for run in runs] for name, runs in results.items()}
        self.accuracies = {name: [accuracy(run) for run in runs] for name, runs in cut.items()}
        self.gaps = [paired_gain([run], [self.pgd]) for run in cut["vanilla"]]

    @property
    def reported_gap(self) -> float:
        return self.reported["square"]["vanilla"] - self.reported["eot_pgd20"]["vanilla"]

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"queries": budget}
            | {METHOD_LABELS[name]: values[row] for name, values in self.accuracies.items()}
            | {"vanilla's_gap_to_PGD-20": self.gaps[row]}
            for row, budget in enumerate(self.budgets)
        ]

    def figure(self) -> Figure:
        figure, panel = plots.panels(height=3.4)
        for series, (name, values) in enumerate(self.accuracies.items()):
            plots.curve(panel, self.budgets, values, f"{METHOD_LABELS[name]}, measured", series)
        under_pgd = 100 * self.pgd.accuracy
        panel.axhline(under_pgd, color="0.3", linestyle=":", label="vanilla under PGD-20, measured")
        if self.reported:
            label = f"that plus the paper's gap to Square ({self.reported_gap:.1f})"
            panel.axhline(under_pgd + self.reported_gap, color="0.3", linestyle="--", label=label)
        panel.set(xscale="log", xlabel="Square's queries for each image", ylabel="accuracy (%)")
        panel.set_xticks(self.budgets, [f"{budget:,}" for budget in self.budgets])
        panel.minorticks_off()
        plots.legend(figure, columns=2)
        return figure

    def summary(self) -> str:
        """Which budgets are consistent with the paper: those whose interval holds its gap."""
        gaps = dict(zip(self.budgets, self.gaps, strict=True))
        most = self.budgets[-1]
        text = (
            f"With {most:,} queries, vanilla's gap between Square and PGD-20 is "
            f"{wording.points(gaps[most])}."
        )
        if not self.reported:
            return text
        papers = self.reported_gap
        text += f" The paper's gap is {show(papers, '+.1f')}."
        if consistent := [f"{n:,}" for n, gap in gaps.items() if gap.low <= papers <= gap.high]:
            budgets = wording.listed(consistent)
            return f"{text} On this model, that is consistent with {budgets} queries."
        nearest = min(gaps, key=lambda budget: abs(gaps[budget].value - papers))
        return (
            f"{text} On this model, none of these budgets is consistent with that. The nearest is "
            f"{nearest:,} queries, with {wording.points(gaps[nearest])}."
        )
