# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What does ReiT cost in time and memory?
#
# Table S2 counts operations. This notebook uses a clock. To time your own machine, leave it idle
# and set `fresh = True`.

# %% tags=["parameters"]
from reit_study import forget_settings

forget_settings(globals())  # so that a line deleted below no longer counts

profile = "cpu"  # quick, cpu, pretrained, deit or paper
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # allow a long run for what is not shipped
fresh = False  # compute everything anew
# ... keeps the profile's value. Any other setting may be added here.
timed_backbones = ...
timing_rounds = ...

# %%
from reit_study import open_study, wording

study = open_study("cost", globals())
settings, report = study.settings, study.report
vit, swin = map(wording.backbone, settings.timed_backbones)
report.opening(
    paper="The supplement reports no times. It counts 0.38% more operations for DeiT-T at 32 px, "
    "and 2.24% for Swin-T.",
    here=f"Random weights and random images of 32 px, in {vit} and {swin}.",
)

# %%
import numpy as np
from scipy import stats

from reit_audit.results import Estimate
from reit_study import plots, speed_ratios

# %% [markdown]
# ## Timing
#
# ReiT's baseline is the same model without tokens. The two are timed in turn, so that a busy moment
# slows both.

# %%
cases = study.measure(
    speed_ratios, backbones=list(settings.timed_backbones), rounds=settings.timing_rounds
)
has_targets = settings.timed_backbones == ("deit_t", "swin_t")
if has_targets:
    report.note("The targets are our own. One that lies between the quartiles may go either way.")

# %%
about = {
    "profile": settings.profile,
    "data": "random images",
    "model": f"{' and '.join(map(wording.short_name, settings.timed_backbones))} at 32 px",
    "hardware": study.hardware,
}
rows = []
for case in cases:
    row = {"what": case["what"], "measured": case["median"], "against": case["against"]}
    row["rounds"] = len(case["ratios"])
    if row["rounds"] > 1:
        row["lower_quartile"], row["upper_quartile"] = np.quantile(case["ratios"], [0.25, 0.75])
    if has_targets:
        row["target"] = case["target"]
        row["outcome"] = "holds" if case["holds"] else "missed"
    rows.append(row)
report.table(
    "cost",
    rows,
    "ReiT's time or memory as a multiple of the baseline's, and its median where there are several "
    "rounds. Memory is the peak of live tensors, weights included.",
    dict.fromkeys(["measured", "lower_quartile", "upper_quartile"], ".3f"),
    **about,
)

# %%
shown = [case for case in cases if case["is_ratio"]]
spans = [np.quantile(case["ratios"], [0.5, 0.25, 0.75]) for case in shown]
figure, panel = plots.panels(height=3.4)
plots.dots(panel, [case["what"] for case in shown], {"median and quartiles": spans})
if has_targets:
    limits = [case["limit"] for case in shown]
    panel.plot(limits, range(len(shown)), "|", color=plots.COLOURS[1], ms=12, label="target")
panel.axvline(1, color="0.3", linewidth=0.8)
plots.legend(figure)
panel.set(xlabel="times the baseline (lower is better)")
caption = "ReiT's time or memory as a multiple of the baseline's."
report.figure("cost", figure, caption, **about)

# %% [markdown]
# ## Conclusion
#
# A time holds only for the hardware that its caption names. Nothing here is compiled.

# %%
if has_targets:
    low, high = stats.quantile_test(cases[0]["ratios"]).confidence_interval()  # of the median
    report.verdict(
        "At batch 64, ReiT's inference takes under a tenth longer than a plain DeiT-T's",
        "supported" if high < 1.1 else "contradicted" if low > 1.1 else "inconclusive",
        f"It takes {Estimate(cases[0]['median'], low, high):.2f} times as long. "
        f"{sum(case['holds'] for case in cases)} of {len(cases)} targets hold.",
    )
large, single, windows = (case["median"] for case in cases[:3])
report.answer(
    f"With ReiT, {vit} takes {large:.2f} times as long on 64 images and {single:.2f} times on one. "
    f"On 64 images, {swin} takes {windows:.2f} times as long."
)

# %%
study.finish()
