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
# # Table S1: does ReiT gain under the paper's four attacks?
#
# An adversarial attack changes an image slightly, so that a classifier gets it wrong. Adversarial
# training teaches a model on such images. ReiT goes one step further: it adds a random token to
# each attention layer, so that the attacker never meets quite the same model twice.
#
# The paper's Table S1 compares ReiT with **vanilla**, the same training without the token. This
# notebook trains both alike, and attacks them as the paper does. We call those attacks *stock*,
# because they run as they were published.

# %% [markdown] tags=["jupyter-only"]
# This notebook plots our shipped results on the paper's model, and asks before it starts anything
# long. Set `profile = "cpu"` for the results on a small model, or `profile = "quick"` to compute on
# bundled digits in a minute or two. `fresh = True` repeats our run.

# %% tags=["parameters"]
from reit_study import forget_settings

forget_settings(globals())  # so that a line deleted below no longer counts

profile = "deit"  # quick, cpu, pretrained, deit or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # allow a long run for what is not shipped
fresh = False  # compute everything anew
# ... keeps the profile's value. Any other setting may be added here.
methods = ...
seeds = ...
epochs = ...
eps = ...
images = ...
query_images = ...
queries = ...

# %%
from reit_study import open_study

study = open_study("table_s1", globals())
settings, report = study.settings, study.report

# %%
study.introduce(
    paper="A pretrained DeiT-T on CIFAR-10 gains 0.66 and 0.61 points of accuracy under EoT PGD-10 "
    "and -20, 1.25 under OnePixel and 6.98 under Square."
)

# %%
import pandas as pd
import seaborn as sns
import torch

from reit_audit import ATTACKS, evaluate
from reit_audit.results import Cause
from reit_study import (
    Gains,
    example,
    pictures,
    plots,
    profile_settings,
    reported,
    verdicts,
    wording,
)
from reit_study.report.square_curve import SquareCurve

# %% [markdown]
# ## The recipe
#
# In each step of adversarial training, the model first attacks its own batch, and then learns from
# the attacked images.

# %%
ours, papers = wording.recipe(settings), wording.recipe(profile_settings("paper"))
report.table(
    "table_s1_recipe",
    [{"ingredient": name, "here": ours[name], "the paper": papers[name]} for name in ours],
    "How the models of this run were trained, beside the paper's recipe for CIFAR-10. Table S1 "
    "does not name its trainer, so we take PGD-10 from the authors' example command.",
)

# %% [markdown]
# ## Training
#
# For each seed, all methods start from the same weights and see the same batches, so ReiT differs
# from vanilla in the token alone. Each model keeps the epoch that does best under attack on a
# validation split.

# %%
# For a row of your own, put study.add_method("name", function) here (tutorial 7).
study.require_methods()
labels = study.methods
models = {method: [study.train(method, seed) for seed in settings.seeds] for method in labels}

for method in labels:
    for model in models[method]:
        for message in model.record["result"]["warnings"]:
            report.note(f"Training gave a warning for {model.label}. {message}")

# %% [markdown]
# A gap between the curves shows how much the token helps or hinders learning.

# %%
history = pd.concat(
    pd.DataFrame(model.history).assign(method=labels[method], model=model.label)
    for method in labels
    for model in models[method]
).reset_index()
history[["clean", "robust"]] *= 100
titles = {"loss": "training loss", "clean": "clean accuracy (%)", "robust": "PGD-10 accuracy (%)"}

figure, axes = plots.panels(3)
lines = {"units": "model", "estimator": None, **plots.series_by(history, "method")}
for panel, (column, title) in zip(axes, titles.items(), strict=True):
    sns.lineplot(history, x="epoch", y=column, ax=panel, **lines).set(ylabel=title)
    panel.locator_params("x", integer=True, min_n_ticks=1)
plots.legend(figure)
report.figure(
    "table_s1_training",
    figure,
    "Adversarial training, with a line for each method and seed. Accuracies are on the validation "
    "split, and ReiT is validated with one random token and no search.",
    trainer=settings.trainer,
    images=f"up to {settings.validation_images:,} for validation",
)

# %% [markdown]
# ## The four attacks
#
# A *white-box* attack has the model's weights, and a *black-box* attack sees only its outputs.
#
# | attack | kind | what it does |
# |---|---|---|
# | EoT PGD-10, -20 | white-box | takes 10 or 20 steps up the loss, and keeps each pixel within ε |
# | OnePixel | black-box | searches for the place and colour of one pixel, with no bound |
# | Square | black-box | repaints random squares within ε, and keeps those that seem to help |
#
# PGD is projected gradient descent. A random model has another gradient for every draw of its
# tokens, so EoT (expectation over transformation) averages two of them in each step.
#
# Each attack follows torchattacks' algorithm. The images that it returns are scored on fresh draws
# of the tokens, which the attack has never seen.

# %%
counts = {
    "clean": settings.count("clean_images"),
    "eot_pgd": settings.images,
    "eot_pgd20": settings.images,
    "onepixel": settings.count("onepixel_images"),
    "square": settings.query_images,
}
results = {
    (attack, method): [study.attack(model, attack, count) for model in models[method]]
    for attack, count in counts.items()
    for method in labels
}

# %%
pictured = "reit" if "reit" in labels else next(iter(labels))
if study.has_data and models[pictured][0].path:  # records hold no images
    with example(study, {labels[pictured]: models[pictured][0]}) as shown, torch.no_grad():
        model = shown.models[labels[pictured]]
        clean, truth = shown.images[: pictures.SHOWN], shown.labels[: pictures.SHOWN]
        options = {"eps": shown.eps, "keep_images": True, "compile": False, "progress": False}
        result = evaluate(model, clean, truth, attacks="eot_pgd20", **options)["eot_pgd20"]
        attacked = result.adversarial.to(clean)
        votes = [torch.stack([model(x).argmax(1) for _ in range(50)]) for x in (clean, attacked)]

    report.figure(
        "table_s1_images",
        pictures.attacked_images(clean, attacked, truth, votes, shown.classes),
        f"The first test images before and after EoT PGD-20 at {wording.radius(shown.eps)}, with "
        f"the true class above and the usual answer of {labels[pictured]} below.",
        **shown.about,
    )

# %% [markdown]
# ## Table S1
#
# ReiT's answer is random, so we classify each image several times and average. The paper does so
# once.

# %%
paper = reported("table_s1")["accuracy"] if study.has_reported else {}
about_reported = " The reported numbers are for DeiT-T on CIFAR-10." if paper else ""
gains = Gains(results, labels, study.classes, paper, study.is_the_papers)

rows = gains.rows_by_method()
recipe = "is the paper's" if ours == papers else "differs from the paper's"
report.table(
    "table_s1",
    rows,
    f"Accuracy in percent at {wording.radius(settings.eps)}. Ours is the mean of "
    f"{wording.counted(len(settings.seeds), 'training seed')} and {settings.draws} draws, and "
    f"Square has {settings.queries:,} queries. Our recipe {recipe}.{about_reported} OnePixel and "
    "Square can overstate the accuracy of a random model.",
    dict.fromkeys(rows[0], ".2f"),
)

# %% [markdown]
# The next table has the same accuracies with their intervals. *Persistent* accuracy is the share of
# images that are right on every draw. It is what is left if an attacker may send an image again.

# %%
moved = pd.Series(run.distance for method in labels for run in results["onepixel", method]).mean()
report.table(
    "table_s1_accuracies",
    gains.accuracy_rows(),
    "Accuracy in percent, with a 95% interval over images. OnePixel is not bound by ε: it moved "
    f"the images by {moved:.2f} in L2 on average.{about_reported}",
    {"reported": ".2f"},
    trainer=settings.trainer,
)

# %% [markdown]
# ## Is the gain there?
#
# The paper's claim is about differences. Both models meet the same images, so their difference is
# known more precisely than either accuracy.

# %%
if not gains.rivals:
    report.note("A gain needs vanilla and another among the `methods`.")
else:
    caption = (
        f"Each method's accuracy minus vanilla's under the paper's attacks, in points, with a 95% "
        f"interval over {gains.over}.{about_reported}"
    )
    rows = gains.gain_rows()
    report.table("table_s1_gains", rows, caption, {"measured": "+.2f", "reported": "+.2f"})
    report.note(f"{verdicts.RULE} {gains.limits()}")
    sizes = wording.span(row["images"] for row in rows)
    report.figure("table_s1_gains", gains.figure(), caption, images=sizes)

# %%
for (attack, method), verdict in gains.verdicts.items():
    if attack != "clean":
        claim = f"{labels[method]} gains under stock {ATTACKS[attack].label}"
        report.verdict(claim, verdict.word, verdict.evidence)

# %% [markdown]
# ## The released code's inference
#
# The supplement adds the term $R(X, r)$ to each layer. At inference, the authors' released code
# adds the token $r$ itself. The code behind Table S1 was not released, so we do not know which of
# the two made it. We attack the same weights both ways.

# %%
has_further_rows = settings.count("released_code_images") and {"vanilla", "reit"} <= labels.keys()
if has_further_rows:
    variants = {
        "vanilla": models["vanilla"][0],
        "reit": models["reit"][0],
        "token": models["reit"][0].at_inference(inference="token"),
    }
    requests = {
        "clean": (counts["clean"], {}),
        "eot_pgd20": (counts["eot_pgd20"], {}),
        "square": (settings.count("released_code_images"), {"n_queries": 100}),
    }
    as_released = Gains(
        {
            (attack, name): [study.attack(model, attack, count, **given)]
            for attack, (count, given) in requests.items()
            for name, model in variants.items()
        },
        {"vanilla": "vanilla", "reit": "ReiT", "token": "ReiT, adding the token itself"},
        study.classes,
        {attack: row | {"token": row["reit"]} for attack, row in paper.items()},
    )
    caption = f"This is the first training seed, and Square has 100 queries.{about_reported}"
    if paper:
        caption += " The paper gives 5,000 queries, and one number for ReiT."
    report.table(
        "table_s1_released",
        as_released.accuracy_rows(),
        f"Accuracy in percent with either kind of inference. {caption}",
        {"reported": ".2f"},
    )
    report.table(
        "table_s1_released_gains",
        [r for r in as_released.gain_rows() if r["method"] != "ReiT" or r["attack"] == "Square"],
        "The gains that differ from those above, in points, with a 95% interval over "
        f"{as_released.over}. {caption}",
        {"measured": "+.2f", "reported": "+.2f"},
    )
else:
    report.note("This run leaves that out. It needs vanilla, ReiT and released_code_images.")

# %% [markdown]
# ## How many queries did the paper's Square have?
#
# With enough queries, Square usually brings a model without noise down to about where PGD does. The
# paper's vanilla model is 23.6 points more accurate under Square than under PGD-20. Our hypothesis
# is that its Square had far fewer than the stated 5,000 queries.
#
# To test that, we give Square several numbers of queries. A number is consistent with the paper if
# the paper's gap between Square and PGD-20 lies inside the 95% interval of ours.

# %%
if has_further_rows:
    budgets = sorted(budget for budget in settings.square_budgets if budget < settings.queries)
    by_budget = {}
    for method in ("vanilla", "reit"):
        first, count = models[method][0], counts["square"]
        shorter = [study.attack(first, "square", count, n_queries=budget) for budget in budgets]
        by_budget[method] = [*shorter, results["square", method][0]]
    under_pgd = results["eot_pgd20", "vanilla"][0]
    curve = SquareCurve([*budgets, settings.queries], by_budget, under_pgd, paper)
    caption = (
        "Accuracy under stock Square by its budget of queries, on the first training seed. Each "
        "budget is a run of its own, and intervals are 95% over images."
    )
    sizes, signed = f"{curve.images:,}", {"vanilla's_gap_to_PGD-20": "+.1f"}
    report.figure("table_s1_queries", curve.figure(), caption, images=sizes)
    report.table("table_s1_queries", curve.rows(), caption, signed, images=sizes)
    report.note(curve.summary())
else:
    report.note("This run leaves that out too.")

# %% [markdown]
# ## Conclusion
#
# OnePixel and Square were published for models that always give the same answer for the same image.
# On a random model, a gain under them may be a failure of the attack. The `audit` notebook tests
# that.

# %%
doubts = {
    d: None for runs in results.values() for d in zip(runs[0].causes, runs[0].warnings, strict=True)
}
for cause, message in doubts:
    if cause != Cause.NOISE:  # which is said above
        report.note(message)
findings = [gains.summary(method) for method in gains.rivals] or ["There is nothing to compare."]
report.answer(" ".join(findings))

# %%
study.finish()
