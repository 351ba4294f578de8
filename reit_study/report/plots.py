"""One style for every figure. Series differ in marker as well as in colour."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns

from reit_core.evaluation.results import Estimate

# Okabe and Ito's colours, which stay apart under the common colour blindnesses.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
MARKERS = "os^Dv*"


def panels(columns: int = 1, rows: int = 1, *, height: float = 2.8, **options: Any) -> Any:
    """A figure of a paper's full width, and its axes."""
    style = {"pdf.fonttype": 42, "legend.frameon": False, "figure.dpi": 110, "grid.color": "0.92"}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    sns.set_theme("paper", "whitegrid", COLOURS, font="DejaVu Sans", rc=style)
    return plt.subplots(rows, columns, figsize=(7.5, height), layout="constrained", **options)


def curve(
    axes: Any, x: Sequence[float], y: Sequence[Estimate], label: str, series: int, **style: Any
) -> None:
    """A line with its 95% band. `series` picks the colour and the marker."""
    value, low, high = np.array(y).T
    style = {"marker": MARKERS[series], "markersize": 4} | style
    axes.plot(x, value, label=label, color=COLOURS[series], **style)
    axes.fill_between(x, low, high, color=COLOURS[series], alpha=0.13, linewidth=0)


def dots(axes: Any, names: Sequence[str], series: Mapping[str, Sequence[Estimate]]) -> None:
    """A row for each name, with each series' value and 95% interval."""
    for number, (label, estimates) in enumerate(series.items()):
        value, low, high = np.array(estimates).T
        rows = np.arange(len(names)) + 0.26 * (number - (len(series) - 1) / 2)
        errors = np.abs([value - low, high - value])
        style = {"fmt": MARKERS[number], "color": COLOURS[number], "markersize": 4}
        axes.errorbar(value, rows, xerr=errors, label=label, **style)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
