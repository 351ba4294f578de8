"""The audit's main figure: for each model, the gain that each of three attackers leaves."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from reit_audit.auditing.sentences import NAMES
from reit_audit.results import Estimate
from reit_study.data.parts import printable
from reit_study.report import plots, wording
from reit_study.report.tables import show
from reit_study.resources import shipped_results
from reit_study.settings.profiles import profile_settings

ATTACKERS = {
    "square": "stock Square\n(the paper's attack)",
    "query_adaptive": "adaptive\nblack-box attack",
    "adaptive": "adaptive\nwhite-box attack",
}
WIDTH = 5.4  # inches, so that a phone still shows its text


class Model(NamedTuple):
    """One panel. Each method's `gains`, and the numbers of `images`, follow ATTACKERS."""

    data: str
    name: str
    seeds: int
    gains: Mapping[str, Sequence[Estimate]]
    images: Sequence[int]
    is_for_comparison: bool = False  # and so not of this run


def shipped(profile: str) -> Model:
    """The model of that profile's shipped audit."""
    table = pd.read_csv(shipped_results(profile) / "tables" / "audit_verdicts.csv")
    attacks = [NAMES[attack].removeprefix("the ") for attack in ATTACKERS]
    rows = table.query("method == 'ReiT'").set_index("attack").loc[attacks]
    gains = [Estimate(row.gain, row.gain_low, row.gain_high) for row in rows.itertuples()]
    settings = profile_settings(profile)
    name = wording.backbone(settings.backbone)
    seeds = len(settings.seeds[: settings.audit_seeds])
    return Model(rows["data"].iloc[0], name, seeds, {"ReiT": gains}, list(rows["images"]), True)


def figure(models: Sequence[Model], reported: float | None) -> Figure:
    """`reported` is the paper's gain under stock Square, which is marked in the first panel."""
    heights = [1.1 + 0.35 * len(model.gains) for model in models]
    whole, axes = plots.panels(
        rows=len(models),
        height=0.8 + sum(heights),
        height_ratios=heights,
        sharex=True,
        squeeze=False,
    )
    whole.set_figwidth(WIDTH)
    places = [_plot(panel, model) for panel, model in zip(axes.flat, models, strict=True)]
    if reported is not None:
        label = f"reported for DeiT-T on CIFAR-10: {reported:+.2f}"
        style = {"color": "0.2", "markerfacecolor": "none", "label": label}
        axes.flat[0].plot(reported, places[0]["ReiT"][0], "D", **style)
    axes.flat[-1].set(xlabel="gain over vanilla (points of accuracy)")
    plots.legend(whole, columns=2)
    return whole


def _plot(panel: Any, model: Model) -> dict[str, Any]:
    names = list(ATTACKERS.values())
    places = plots.dots(panel, names, model.gains, first=1)  # the first colour is vanilla's
    edge = panel.get_yaxis_transform()
    for row, (gain, images) in enumerate(zip(model.gains["ReiT"], model.images, strict=True)):
        text = f"ReiT {show(gain.value, '+.1f')}\n{images:,} images"
        panel.text(1.02, row, text, transform=edge, va="center", fontsize="small")
    panel.axvline(0, color="0.3", linewidth=0.8)
    title = printable(f"{model.data} · {model.name} · {wording.counted(model.seeds, 'seed')}")
    if model.is_for_comparison:
        title = f"Shipped, for comparison: {title}"
    # From the left of the row names, where a long title has room.
    panel.set_title(textwrap.fill(title, 64), x=-0.4, loc="left", weight="bold", parse_math=False)
    return places
