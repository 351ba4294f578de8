"""The audit's figure: every attack's result, and the results against the budget of queries."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reit_audit.comparison import accuracy, wrong_answers
from reit_audit.results import Estimate, Result

_LINES = {"square": ("stock Square", "--"), "query_adaptive": ("adaptive black-box", "-")}
_MARKERS = "os^Dv"
_AXES = {"accuracy": "accuracy (%)", "wrong": "wrong answers (%)"}


def query_curve(runs: Mapping[str, Mapping[int, Mapping[str, Result]]]) -> pd.DataFrame:
    """A row for each of `runs[model][queries][attack]`, in percent with a 95% interval."""
    rows = [
        {"model": model, "attack": attack, "queries": queries}
        | accuracy(result).columns("accuracy")
        | wrong_answers(result).columns("wrong")
        for model, by_budget in runs.items()
        for queries, results in by_budget.items()
        for attack, result in results.items()
        if attack in _LINES
    ]
    return pd.DataFrame(rows)


def audit_figure(
    estimates: Mapping[str, Mapping[str, Estimate]], curve: pd.DataFrame, quantity: str
) -> Figure:
    """`estimates[model][attack]` are the accuracies, or the shares that are "wrong"."""
    attacks = list(next(iter(estimates.values())))
    upper = 0.5 + 0.36 * len(attacks)
    figure = Figure(figsize=(5, upper + 2.5), layout="constrained")
    results, queries = figure.subplots(2, height_ratios=[upper, 2.2], gridspec_kw={"hspace": 0.1})
    for number, (model, column) in enumerate(estimates.items()):
        values, lows, highs = (pd.Series(part) for part in zip(*column.values(), strict=True))
        places = values.index + 0.24 * (number - (len(estimates) - 1) / 2)
        spans = [values - lows, highs - values]
        results.errorbar(values, places, xerr=spans, ls="", label=_plain(model), **_look(number))
    results.set_yticks(range(len(attacks)), map(_plain, attacks))
    results.set(xlabel=f"{_AXES[quantity]}, with a 95% interval", ylim=(len(attacks) - 0.5, -0.5))
    results.grid(axis="x", color="0.92")
    models = results.containers
    names = [_plain(model) for model in estimates]
    figure.legend(models, names, loc="outside upper center", ncols=3, frameon=False)

    plot_query_curve(queries, curve, quantity)
    keys = [
        queries.plot([], dashes, color="0.3", label=words)[0] for words, dashes in _LINES.values()
    ]
    queries.legend(handles=keys, frameon=False, fontsize=8, ncols=2, loc=(0, 1))
    for axes in (results, queries):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def rendered(figure: Figure, kind: str) -> bytes:
    """A "png" or a "pdf", with no date in it, and with the TrueType fonts that publishers want."""
    file = io.BytesIO()
    metadata = {"Software": None} if kind == "png" else {"CreationDate": None, "Creator": "reit"}
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=kind, dpi=200, metadata=metadata)
    return file.getvalue()


def plot_query_curve(axes: Axes, curve: pd.DataFrame, quantity: str = "accuracy") -> None:
    """A colour for each model: dashed under stock Square, and solid under `query_adaptive`."""
    for number, (model, rows) in enumerate(curve.groupby("model", sort=False)):
        for attack, (words, dashes) in _LINES.items():
            line, label = rows[rows["attack"] == attack], f"{words}: {_plain(model)}"
            axes.plot(line["queries"], line[quantity], dashes, label=label, **_look(number))
    axes.set(xscale="log", xlabel="queries for each image", ylabel=_AXES[quantity])
    budgets = curve["queries"].unique()
    axes.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
    axes.minorticks_off()


def _look(number: int) -> dict[str, Any]:
    return {"color": f"C{number}", "marker": _MARKERS[number % len(_MARKERS)], "markersize": 4}


def _plain(text: Any) -> str:
    return str(text).replace("$", r"\$")  # which would start a formula
