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

# %%
default = study.train("reit")
retrained = {"σ = 0 (vanilla)": study.train("vanilla")}
for value in settings.retrained_stds:
    retrained[f"σ = {value:g}, trained so"] = study.train("reit", std=value)

arms = {"default": default, **retrained}
for value in settings.retrained_stds:
    arms[f"σ = {value:g}"] = default.at_inference(std=value)
arms |= {
    "1 search step": default.at_inference(steps=1),
    "3 search steps": default.at_inference(steps=3),
    "30 search steps": default.at_inference(steps=30),
    "Adam": default.at_inference(optimizer="adam"),
    "no rescaling": default.at_inference(renormalize=False),
    "r₁ only": default.at_inference(mode="single"),
    "the token itself, as released": default.at_inference(inference="token"),
}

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


def variant_row(label):
    changed = "training" if label in retrained else "inference"
    row = {"variant": label, "changes": "nothing" if label == "default" else changed}
    for key in attacks:
        row[key] = verdicts.accuracy(results[label][key])
    for key in attacks:
        row[f"{key}_change"] = None if label == "default" else change_in(label, key)
    return row


rows = [variant_row(label) for label in arms]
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
search = verdicts.judge(
    [results["default"]["robust"]],
    [results["r₁ only"]["robust"]],
    clean=[results["default"]["clean"]],
    classes=study.classes,
    same_weights=True,
)
report.verdict(
    "On these weights, the search for r₂ raises robust accuracy", search.word, search.evidence
)
clear = [row["variant"] for row in rows[1:] if row["robust_change"].low > 0]
report.note(
    f"More robust than the default by the whole interval: {', '.join(clear) or 'none'}. "
    f"Among {len(rows) - 1} comparisons, one may be so by chance."
)

# %%
study.finish()
