"""One style for every figure. Series differ in marker as well as in colour."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns

from reit_audit.results import Estimate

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
    looks = [look(number) for number in range(names.nunique())]
    return {
        "hue": names,
        "style": names,
        "palette": [each["color"] for each in looks],
        "markers": [each["marker"] for each in looks],
        "dashes": False,
        "linewidth": 0.8,
        "markersize": 3,
        "markeredgewidth": 0,
    }


def curve(
    axes: Any,
    x: Sequence[float],
    y: Sequence[Estimate],
    label: str,
    series: int,
    **style: Any,
) -> None:
    """A line with its 95% band. `series` picks the colour and the marker."""
    value, low, high = np.array(y).T
    style = look(series) | {"markersize": 4} | style
    axes.plot(x, value, label=label, **style)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.13, linewidth=0)


def dots(
    axes: Any, names: Sequence[str], series: Mapping[str, Sequence[Estimate]], first: int = 0
) -> dict[str, np.ndarray]:
    """A row for each name, with each series' value and 95% interval. Returns where each stands.

    `first` picks the first series' colour and marker.
    """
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
            **look(first + number),
        )
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    return places


def legend(figure: Any, columns: int = 4) -> None:
    """One legend for all panels, above them, where no entry can be taken for a point."""
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if panel.get_legend() is not None:
            panel.get_legend().remove()
    figure.legend(entries.values(), entries.keys(), loc="outside upper center", ncols=columns)


def group_rows(panels: Sequence[Any], groups: Sequence[str]) -> None:
    """Name the group of each row of `dots` at the right edge, and shade every other group."""
    for number, group in enumerate(dict.fromkeys(groups)):
        rows = [row for row, name in enumerate(groups) if name == group]
        if number % 2:
            for panel in panels:
                panel.axhspan(rows[0] - 0.5, rows[-1] + 0.5, color="0.95", zorder=0)
        edge = panels[-1].get_yaxis_transform()
        panels[-1].text(1.02, np.mean(rows), group, transform=edge, va="center", color="0.35")


def look(number: int) -> dict[str, Any]:
    """A series' colour and marker. After the sixth, the colours return with other markers."""
    rounds, place = divmod(number, len(COLOURS))
    return {"color": COLOURS[place], "marker": MARKERS[(place + rounds) % len(MARKERS)]}


def _literal(name: str) -> str:
    """A user's name for a legend, where $ starts a formula and a leading _ hides the entry."""
    escaped = name.replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
