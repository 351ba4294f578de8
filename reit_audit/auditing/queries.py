"""Accuracy against the attacker's budget of queries: as a data frame, and as a plot."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from reit_audit.comparison import accuracy
from reit_audit.results import Result

_LINES = {"square": ("stock Square", "--"), "query_adaptive": ("adaptive", "-")}
_MARKERS = "os^Dv"


def query_curve(runs: Mapping[str, Mapping[int, Mapping[str, Result]]]) -> pd.DataFrame:
    """A row for each of `runs[model][queries][attack]`, in percent with a 95% interval."""
    rows = [
        (model, attack, queries, *accuracy(result))
        for model, by_budget in runs.items()
        for queries, results in by_budget.items()
        for attack, result in results.items()
    ]
    columns = ["model", "attack", "queries", "accuracy", "accuracy_low", "accuracy_high"]
    return pd.DataFrame(rows, columns=columns)


def draw_query_curve(axes: Axes, curve: pd.DataFrame) -> None:
    """A colour for each model: dashed under stock Square, and solid under `query_adaptive`."""
    for number, (model, rows) in enumerate(curve.groupby("model", sort=False)):
        marker = _MARKERS[number % len(_MARKERS)]
        look: dict[str, Any] = {"color": f"C{number}", "marker": marker, "markersize": 4}
        name = str(model).replace("$", r"\$")  # which would start a formula
        for attack, (words, dashes) in _LINES.items():
            line = rows[rows["attack"] == attack]
            axes.plot(line["queries"], line["accuracy"], dashes, label=f"{words}: {name}", **look)
    axes.set(xscale="log", xlabel="queries for each image", ylabel="accuracy (%)")
    budgets = curve["queries"].unique()
    axes.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
    axes.minorticks_off()
