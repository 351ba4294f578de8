"""One style for every figure. Series differ in marker as well as in colour."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns

from reit_core.evaluation.results import Estimate

# Okabe and Ito's colours, which stay apart under the common colour blindnesses.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
MARKERS = "os^Dv*"
_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.dpi": 110,
    "grid.color": "0.92",
    "legend.frameon": False,
    "pdf.fonttype": 42,
}


def panels(columns: int = 1, rows: int = 1, *, height: float = 2.8, **options: Any) -> Any:
    """A figure of a paper's full width, and its axes."""
    sns.set_theme("paper", "whitegrid", COLOURS, font="DejaVu Sans", rc=_STYLE)
    return plt.subplots(rows, columns, figsize=(7.5, height), layout="constrained", **options)


def series_by(frame: pd.DataFrame, column: str) -> dict[str, Any]:
    """The arguments under which seaborn gives each value of `column` its colour and marker."""
    names = frame[column].map(_literal)
    looks = [_look(number) for number in range(names.nunique())]
    return {
        "hue": names,
        "style": names,
        "palette": [look["color"] for look in looks],
        "markers": [look["marker"] for look in looks],
        "dashes": False,
        "linewidth": 0.8,
        "markersize": 3,
        "markeredgewidth": 0,
    }


def curve(
    axes: Any, x: Sequence[float], y: Sequence[Estimate], label: str, series: int, **style: Any
) -> None:
    """A line with its 95% band. `series` picks the colour and the marker."""
    value, low, high = np.array(y).T
    look = _look(series)
    axes.plot(x, value, label=label, **look | {"markersize": 4} | style)
    axes.fill_between(x, low, high, color=look["color"], alpha=0.13, linewidth=0)


def dots(
    axes: Any, names: Sequence[str], series: Mapping[str, Sequence[Estimate]]
) -> dict[str, np.ndarray]:
    """A row for each name, with each series' value and 95% interval. Returns where each stands."""
    if not names:
        axes.set_visible(False)
        return {}
    spacing = min(0.26, 0.8 / len(series))
    places = {}
    for number, (label, estimates) in enumerate(series.items()):
        value, low, high = np.array(estimates).T
        places[label] = np.arange(len(names)) + spacing * (number - (len(series) - 1) / 2)
        axes.errorbar(
            value,
            places[label],
            xerr=np.abs([value - low, high - value]),
            label=_literal(label),
            linestyle="none",
            markersize=4,
            **_look(number),
        )
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    return places


def _look(number: int) -> dict[str, Any]:
    """After the sixth series, the colours come round again with other markers."""
    rounds, place = divmod(number, len(COLOURS))
    return {"color": COLOURS[place], "marker": MARKERS[(place + rounds) % len(MARKERS)]}


def _literal(name: str) -> str:
    """A user's name for a legend, where $ starts a formula and a leading _ hides the entry."""
    escaped = name.replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
