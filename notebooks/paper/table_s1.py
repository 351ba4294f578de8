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
# # Table S1: EoT and black-box attacks
#
# The supplement reports that ReiT is more accurate than the same adversarial training without
# tokens ("vanilla") under four attacks: by 0.6 points under EoT PGD, 1.2 under OnePixel and 7 under
# Square. This notebook trains both alike and runs those attacks **as published**.
#
# The published black-box attacks were written for fixed models. The `audit` notebook asks how much
# of any gain here is left when the attacker allows for the noise.

# %% tags=["parameters"]
profile = "cpu"  # quick, cpu or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # compute even where the shipped records match
fresh = False  # ignore stored results too
# None keeps the profile's value. Any other setting may be added here.
seeds = None
epochs = None
eps = None
images = None
query_images = None
queries = None

# %%
from reit_study.settings.parameters import open_study

study = open_study("table_s1", globals())
settings, report = study.settings, study.report

# %%
import numpy as np

from reit_core.evaluation.catalog import ATTACKS
from reit_study.experiments.study import METHODS
from reit_study.report import plots, verdicts
from reit_study.resources import reported

# %% [markdown]
# ## Training
#
# For each seed, vanilla and ReiT share their starting weights, their batches and their recipe. They
# differ in the token alone. Each keeps the epoch that does best under PGD-10 on a validation split.

# %%
models = {method: [study.train(method, seed) for seed in settings.seeds] for method in METHODS}

figure, axes = plots.panels(3)
curves = {"loss": (1, "training loss"), "clean": (100, "clean accuracy (%)")}
curves["robust"] = (100, "PGD-10 accuracy (%)")
for panel, (key, (scale, title)) in zip(axes, curves.items(), strict=True):
    for series, method in enumerate(METHODS):
        for model in models[method]:
            values = [scale * epoch[key] for epoch in model.history]
            label = METHODS[method] if model is models[method][0] else None
            style = {"color": plots.COLOURS[series], "marker": plots.MARKERS[series]}
            panel.plot(range(1, len(values) + 1), values, label=label, lw=0.8, ms=2.5, **style)
    panel.set(xlabel="epoch", ylabel=title)
    panel.xaxis.get_major_locator().set_params(integer=True)
axes[2].legend()
ramp = " The loss rises while ε grows to its full size." if settings.eps_ramp[1] else ""
report.figure(
    "table_s1_training",
    figure,
    f"One line for each seed. Accuracies are on the validation split.{ramp}",
    trainer=settings.trainer,
    images=f"up to {settings.validation_images:,} for validation",
)
for model in models["vanilla"] + models["reit"]:
    for message in model.record["result"]["warnings"]:
        report.note(f"{model.label}: {message}")

# %% [markdown]
# ## The four attacks
#
# Each attack runs through torchattacks with the supplement's settings. Its images are then scored
# on fresh tokens that it never saw. *Measured* is the mean over those draws, which is what the
# paper's single draw estimates. *Persistent* is the share of images that are right on every draw.

# %%
counts = dict.fromkeys(["clean", "eot_pgd", "eot_pgd20"], settings.images)
counts |= dict.fromkeys(["onepixel", "square"], settings.query_images)
results = {
    (attack, method): [study.attack(model, attack, count) for model in models[method]]
    for attack, count in counts.items()
    for method in METHODS
}

paper = reported("table_s1")["accuracy"] if study.has_reported else {}
rows = []
for (attack, method), runs in results.items():
    by_seed = [100 * run.accuracy for run in runs]
    row = {
        "attack": ATTACKS[attack].label,
        "method": METHODS[method],
        "images": len(runs[0].correct),
        "measured": verdicts.accuracy(*runs),
        "seed_sd": float(np.std(by_seed, ddof=1)) if len(runs) > 1 else None,
        "persistent": 100 * float(np.mean([run.persistent_accuracy for run in runs])),
    }
    rows.append(row | ({"reported": paper[attack][method]} if attack in paper else {}))

about_reported = " Reported is the paper's pretrained DeiT-T on CIFAR-10." if paper else ""
report.table(
    "table_s1",
    rows,
    f"Accuracy in percent at ε = {255 * settings.eps:.3g}/255, averaged over "
    f"{len(settings.seeds)} training seed(s) and {settings.draws} draws, with a 95% interval over "
    f"images. Square has {settings.queries:,} queries. OnePixel is not bound by ε: it moved "
    f"ReiT's images by {results['onepixel', 'reit'][0].distance:.2f} in L2 on average."
    + about_reported,
    {"reported": ".2f"},
    trainer=settings.trainer,
)
for attack in counts:
    for message in results[attack, "reit"][0].warnings:
        report.note(message)

# %% [markdown]
# ## Is the gain there?
#
# The claim is about differences, and a difference on the same images is measured far better than
# either accuracy. The rule comes first, and the numbers follow.

# %%
report.note(verdicts.RULE)
gains = {
    attack: verdicts.gain(*(results[attack, m] for m in ("reit", "vanilla"))) for attack in counts
}
claims = {attack: paper[attack]["reit"] - paper[attack]["vanilla"] for attack in paper}
rows = []
for attack, gain in gains.items():
    pairs = zip(results[attack, "reit"], results[attack, "vanilla"], strict=True)
    row = {
        "attack": ATTACKS[attack].label,
        "images": len(results[attack, "reit"][0].correct),
        "measured": gain,
        "by_seed": "("
        + ", ".join(f"{100 * (a.accuracy - b.accuracy):+.1f}" for a, b in pairs)
        + ")",
    }
    if attack in claims:
        row["reported"] = claims[attack]
    if attack != "clean":
        row["verdict"] = verdicts.verdict(gain, claims.get(attack, 0))
    rows.append(row)
report.table(
    "table_s1_gains",
    rows,
    "ReiT minus vanilla, in points, with a 95% interval over images and seeds." + about_reported,
    {"measured": "+.2f", "reported": "+.2f"},
)

figure, panel = plots.panels(height=2.6)
plots.dots(panel, [row["attack"] for row in rows], {"measured": list(gains.values())})
if claims:
    places = [list(gains).index(attack) for attack in claims]
    label = "reported (pretrained DeiT-T, CIFAR-10)"
    panel.plot(claims.values(), places, "D", color="0.2", mfc="none", label=label)
panel.axvline(0, color="0.3", linewidth=0.8)
panel.set(xlabel="ReiT minus vanilla (points of accuracy)")
panel.legend()
report.figure(
    "table_s1_gains",
    figure,
    "ReiT's gain under the published attacks, with 95% intervals over images and seeds.",
    images=f"{rows[0]['images']:,}, and {rows[-1]['images']:,} for OnePixel and Square",
)

for row in rows[1:]:
    gain = row["measured"]
    evidence = f"The gain is {gain.value:+.2f} points [{gain.low:+.2f}, {gain.high:+.2f}]."
    if row["verdict"] == "inconclusive" and gain.high - gain.value > row.get("reported", np.inf):
        evidence += " This run is too small to resolve a gain of the reported size."
    report.verdict(
        f"ReiT gains under stock {row['attack']}, on this model", row["verdict"], evidence
    )

# %%
study.finish()
