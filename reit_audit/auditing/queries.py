"""Accuracy against the attacker's budget of queries: as a data frame, and as a plot."""

import io
import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reit_audit.comparison import accuracy
from reit_audit.results import Result

_LINES = {"square": ("stock Square", "--"), "query_adaptive": ("adaptive black-box", "-")}
_MARKERS = "os^Dv"


def query_curve(runs: Mapping[str, Mapping[int, Mapping[str, Result]]]) -> pd.DataFrame:
    """A row for each of `runs[model][queries][attack]`, in percent with a 95% interval."""
    rows = [
        {
            "model": model,
            "attack": attack,
            "queries": queries,
            **accuracy(result).columns("accuracy"),
        }
        for model, by_budget in runs.items()
        for queries, results in by_budget.items()
        for attack, result in results.items()
    ]
    return pd.DataFrame(rows)


def query_figure(curve: pd.DataFrame, caption: str = "") -> Figure:
    """The curves with their legend above, and a caption below, as figures get copied alone."""
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.subplots()
    plot_query_curve(axes, curve)
    axes.spines[["top", "right"]].set_visible(False)
    handles = axes.get_lines()
    by_attack = [*handles[::2], *handles[1::2]]  # a column for each
    figure.legend(handles=by_attack, loc="outside upper center", ncols=2, frameon=False, fontsize=8)
    if caption:
        figure.supxlabel(textwrap.fill(caption, 84), fontsize=7, color="0.35", parse_math=False)
    return figure


def rendered(figure: Figure, kind: str) -> bytes:
    """A "png" or a "pdf", with no date in it, and with the TrueType fonts that publishers want."""
    file = io.BytesIO()
    metadata = {"Software": None} if kind == "png" else {"CreationDate": None, "Creator": "reit"}
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=kind, dpi=200, metadata=metadata)
    return file.getvalue()


def plot_query_curve(axes: Axes, curve: pd.DataFrame) -> None:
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
