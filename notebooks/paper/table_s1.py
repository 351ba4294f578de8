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
profile = "cpu"  # quick, cpu, pretrained or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # compute even where the shipped records match
fresh = False  # ignore stored results too
# ... keeps the profile's value. Any other setting may be added here.
methods = ...
seeds = ...
epochs = ...
eps = ...
images = ...
query_images = ...
queries = ...

# %%
from reit_study.settings.parameters import open_study

study = open_study("table_s1", globals())
settings, report = study.settings, study.report

# %%
import numpy as np
import pandas as pd
import seaborn as sns

from reit_core.evaluation.catalog import ATTACKS
from reit_study.report import plots, verdicts
from reit_study.report.tables import show
from reit_study.resources import reported

# %% [markdown]
# ## Training
#
# For each seed, all methods share their starting weights, their batches and their recipe. ReiT
# differs from vanilla in the token alone. Each keeps the epoch that does best under PGD-10 on a
# validation split.
#
# For a row of your own, call `study.add_method("name", function)` at the top of the next cell, with
# a function that changes a model (`docs/extending.md`).

# %%
study.require_methods()
labels = study.methods
models = {method: [study.train(method, seed) for seed in settings.seeds] for method in labels}

# %%
history = pd.concat(
    pd.DataFrame(model.history).assign(method=labels[method], model=model.label)
    for method in labels
    for model in models[method]
).reset_index()
history[["clean", "robust"]] *= 100
titles = {"loss": "training loss", "clean": "clean accuracy (%)", "robust": "PGD-10 accuracy (%)"}

figure, axes = plots.panels(3)
for panel, (column, title) in zip(axes, titles.items(), strict=True):
    sns.lineplot(
        history,
        x="epoch",
        y=column,
        units="model",
        estimator=None,
        legend=column == "robust",
        ax=panel,
        **plots.series_by(history, "method"),
    )
    panel.set(ylabel=title)
    panel.locator_params("x", integer=True, min_n_ticks=1)
axes[-1].legend(title=None)
ramp = " The loss rises while ε grows to its full size." if settings.eps_ramp[1] else ""
report.figure(
    "table_s1_training",
    figure,
    f"One line for each seed. Accuracies are on the validation split.{ramp}",
    trainer=settings.trainer,
    images=f"up to {settings.validation_images:,} for validation",
)
for method in labels:
    for model in models[method]:
        for message in model.record["result"]["warnings"]:
            report.note(f"{model.label}: {message}")

# %% [markdown]
# ## The four attacks
#
# Each attack has the supplement's settings and torchattacks' algorithm. Its images are then scored
# on fresh tokens that it never saw. *Measured* is the mean over those draws, which is what the
# paper's single draw estimates. *Persistent* is the share of images that are right on every draw.

# %%
counts = {
    "clean": settings.images,
    "eot_pgd": settings.images,
    "eot_pgd20": settings.images,
    "onepixel": settings.query_images,
    "square": settings.query_images,
}
results = {
    (attack, method): [study.attack(model, attack, count) for model in models[method]]
    for attack, count in counts.items()
    for method in labels
}

# %%
paper = reported("table_s1")["accuracy"] if study.has_reported else {}
about_reported = " Reported is the paper's pretrained DeiT-T on CIFAR-10." if paper else ""


def accuracy_row(attack, method):
    runs = results[attack, method]
    by_seed = [100 * run.accuracy for run in runs]
    row = {
        "attack": ATTACKS[attack].label,
        "method": labels[method],
        "images": len(runs[0].correct),
        "measured": verdicts.accuracy(*runs),
        "seed_sd": float(np.std(by_seed, ddof=1)) if len(runs) > 1 else None,
        "persistent": 100 * float(np.mean([run.persistent_accuracy for run in runs])),
    }
    if paper:
        row["reported"] = paper.get(attack, {}).get(method)
    return row


moved = np.mean([run.distance for method in labels for run in results["onepixel", method]])
report.table(
    "table_s1",
    [accuracy_row(attack, method) for attack, method in results],
    f"Accuracy in percent at ε = {255 * settings.eps:.3g}/255, averaged over "
    f"{len(settings.seeds)} training seed(s) and {settings.draws} draws, with a 95% interval over "
    f"images. Square has {settings.queries:,} queries. OnePixel is not bound by ε: it moved the "
    f"images by {moved:.2f} in L2 on average.{about_reported}",
    {"reported": ".2f"},
    trainer=settings.trainer,
)
for message in dict.fromkeys(text for runs in results.values() for text in runs[0].warnings):
    report.note(message)

# %% [markdown]
# ## Is the gain there?
#
# The claim is about differences, and a difference on the same images is measured far better than
# either accuracy. The rule comes first, and the numbers follow. The paper's gain stands only beside
# the method that it published.

# %%
rivals = [method for method in labels if method != "vanilla" and "vanilla" in labels]
claims = {(attack, "reit"): paper[attack]["reit"] - paper[attack]["vanilla"] for attack in paper}
judged = {
    (attack, method): verdicts.judge(
        results[attack, method],
        results[attack, "vanilla"],
        clean=results["clean", method] + results["clean", "vanilla"],
        classes=study.classes,
        reported=claims.get((attack, method)),
        same_model=study.is_the_papers,
    )
    for attack in counts
    for method in rivals
}
report.note(verdicts.RULE if rivals else "A gain needs vanilla and another among the `methods`.")


def gain_row(attack, method):
    pairs = zip(results[attack, method], results[attack, "vanilla"], strict=True)
    by_seed = ", ".join(show(100 * (ours.accuracy - base.accuracy), "+.1f") for ours, base in pairs)
    row = {
        "attack": ATTACKS[attack].label,
        "method": labels[method],
        "images": len(results[attack, method][0].correct),
        "measured": judged[attack, method].gain,
        "by_seed": f"({by_seed})",
    }
    if paper:
        row["reported"] = claims.get((attack, method))
    return row | {"verdict": None if attack == "clean" else str(judged[attack, method])}


rows = [gain_row(attack, method) for attack, method in judged]
if rivals:
    over = judged["clean", rivals[0]].over
    report.table(
        "table_s1_gains",
        rows,
        f"Each method minus vanilla, in points, with a 95% interval over {over}.{about_reported}",
        {"measured": "+.2f", "reported": "+.2f"},
    )

# %%
if rivals:
    figure, panel = plots.panels(height=2.2 + 0.4 * len(rivals))
    gains = {labels[m]: [judged[attack, m].gain for attack in counts] for m in rivals}
    places = plots.dots(panel, [ATTACKS[attack].label for attack in counts], gains)
    if paper and "reit" in rivals:
        panel.plot(
            [claims.get((attack, "reit"), np.nan) for attack in counts],
            places[labels["reit"]],
            "D",
            color="0.2",
            markerfacecolor="none",
            label="ReiT as reported (pretrained DeiT-T, CIFAR-10)",
        )
    panel.axvline(0, color="0.3", linewidth=0.8)
    panel.set(xlabel="gain over vanilla (points of accuracy)")
    figure.legend(loc="outside upper center", ncols=4)
    report.figure(
        "table_s1_gains",
        figure,
        f"Gains under the published attacks, with 95% intervals over {over}.",
        images=f"{rows[0]['images']:,}, and {rows[-1]['images']:,} for OnePixel and Square",
    )

for method in rivals:
    for attack in list(counts)[1:]:
        found = judged[attack, method]
        claim = f"{labels[method]} gains under stock {ATTACKS[attack].label}, on this model"
        report.verdict(claim, found.word, found.evidence)

# %%
study.finish()
