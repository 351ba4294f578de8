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
# # Ablations
#
# Which parts of ReiT matter? Each row changes one thing from the default: $\sigma = 0.1$, ten sign
# steps with rescaling, and a coin between $r_1$ and $r_2$.
#
# Training uses one token and no search, so only $\sigma$ can change what is learnt. Those rows
# **retrain**. Every other row runs the default's weights in another way, and changes **inference**
# only. The paper reports no ablation that we hold, so every number here is measured.

# %% tags=["parameters"]
profile = "cpu"  # quick, cpu, pretrained or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # compute even where the shipped records match
fresh = False  # ignore stored results too
# ... keeps the profile's value. Any other setting may be added here.
seeds = ...
eps = ...
retrained_stds = ...
sweep_images = ...

# %%
from reit_study.settings.parameters import open_study

study = open_study("ablations", globals())
settings, report = study.settings, study.report

# %%
from reit_core.evaluation.results import paired_difference
from reit_study.report import plots, verdicts
from reit_study.report.tables import show

# %%
default = study.train("reit")
retrained = {"σ = 0 (vanilla)": study.train("vanilla")} | {
    f"σ = {value:g}, trained so": study.train("reit", std=value)
    for value in settings.retrained_stds
}
changes = {f"σ = {value:g}": {"std": value} for value in settings.retrained_stds}
changes |= {f"{number} search step{'s' * (number > 1)}": {"steps": number} for number in (1, 3, 30)}
changes |= {
    "Adam": {"optimizer": "adam"},
    "no rescaling": {"renormalize": False},
    "r₁ only": {"mode": "single"},
    "the token itself, as released": {"inference": "token"},
}
arms = {"default": default} | retrained
arms |= {label: default.at_inference(**change) for label, change in changes.items()}

# %% [markdown]
# Robust accuracy is under EoT PGD-20, scored on fresh draws. It is an upper bound, which the audit
# holds against stronger attacks for the default. Each change is paired with the default, image by
# image. A retrained row's interval also allows for the spread over trainings.

# %%
attacks = {"clean": "clean", "robust": "eot_pgd20"}
results = {
    label: {key: study.attack(model, name, settings.sweep_images) for key, name in attacks.items()}
    for label, model in arms.items()
}


def change_in(label, key):
    ours, base = results[label][key], results["default"][key]
    if label in retrained:
        return verdicts.gain([ours], [base])
    return verdicts.percent(paired_difference(ours, base))


rows = [
    {"variant": label, "changes": "training" if label in retrained else "inference"}
    | {key: verdicts.accuracy(result) for key, result in results[label].items()}
    | {f"{key}_change": change_in(label, key) for key in attacks}
    for label in arms
]
rows[0] |= {"changes": "nothing", "clean_change": None, "robust_change": None}
count = f"{len(results['default']['clean'].correct):,}"
report.table(
    "ablations",
    rows,
    f"Measured accuracy in percent at ε = {255 * settings.eps:.3g}/255, and the change from the "
    "default in points, for one training seed.",
    {"clean_change": "+.1f", "robust_change": "+.1f"},
    images=count,
)

figure, axes = plots.panels(2, height=3.8, sharey=True)
for panel, key in zip(axes, attacks, strict=True):
    plots.dots(panel, list(arms)[1:], {key: [row[f"{key}_change"] for row in rows[1:]]})
    panel.axhspan(-0.5, len(retrained) - 0.5, color="0.95", zorder=0)
    panel.axvline(0, color="0.3", linewidth=0.8)
    panel.set(xlabel=f"change in {key} accuracy (points)")
report.figure(
    "ablations",
    figure,
    "Changes from the default, with paired 95% intervals. Shaded rows retrain.",
    images=count,
)

# %%
search = verdicts.percent(
    paired_difference(*(results[a]["robust"] for a in ("default", "r₁ only")))
)
report.verdict(
    "On these weights, the search for r₂ raises robust accuracy",
    verdicts.verdict(search),
    f"The pair minus r₁ alone is {show(search, '+.1f')} points. Both use the same weights, so the "
    "interval is over images only.",
)
clear = [row["variant"] for row in rows[1:] if row["robust_change"].low > 0]
report.note(
    f"More robust than the default by the whole interval: {', '.join(clear) or 'none'}. "
    f"Among {len(rows) - 1} comparisons, one may be so by chance."
)

# %%
study.finish()
