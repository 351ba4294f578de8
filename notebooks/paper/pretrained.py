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
# # Does ReiT work on pretrained weights?
#
# The paper fine-tunes a pretrained transformer, and most users would too. But the token passes
# through each layer's own weights, so how much noise it makes depends on them. A $\sigma$ that is
# gentle in a model trained from scratch can drown a pretrained one.
#
# This notebook measures that, and compares three models: **vanilla** (adversarial training without
# tokens), **ReiT** as published, and **ReiT calibrated**, which is our own addition.

# %% tags=["parameters"]
from reit_study import forget_settings

forget_settings(globals())  # so that a line deleted below no longer counts

# Shipped results are plotted. "quick" computes on bundled digits, in a minute or two.
profile = "pretrained"  # quick, cpu, pretrained, deit or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # allow a long run for what is not shipped
fresh = False  # compute everything anew
# ... keeps the profile's value. Any other setting may be added here.
seeds = ...
eps = ...
calibration_ratio = ...
images = ...
query_images = ...
query_audit_images = ...
queries = ...

# %%
from reit_study import open_study

study = open_study("pretrained", globals())
settings, report = study.settings, study.report

# %%
study.introduce(
    paper="A pretrained DeiT-T, fine-tuned for 40 epochs on CIFAR-10 with σ = 0.1 in every layer, "
    "gains 0.61 points under EoT PGD-20 and 6.98 under Square."
)

# %%
from reit_audit import ATTACKS
from reit_audit.auditing.sentences import NAMES
from reit_audit.verdicts import has_learned
from reit_study import METHOD_LABELS, Gains, plots, verdicts, wording

# %% [markdown]
# ## How loud is the token?
#
# The token $r$ adds the term $R = (q(x) \cdot k(r)) \, v(r)$ to an attention layer's output. Two
# things can make it large in a trained model:
#
# - **The key bias.** Softmax ignores it, so training leaves it at any size. $R$ has no softmax, and
#   that part of $R$ stays however small $\sigma$ is.
# - **The scale of the weights,** which differs from layer to layer.
#
# `calibrate` leaves the biases out of the token's $k$ and $v$, and gives each layer the $\sigma$ at
# which $R$ is a small share of its output. Here is that share before any training.

# %%
sizes = {method: study.starting_sizes(method) for method in ("reit", "reit_calibrated")}

figure, panel = plots.panels()
for series, (method, values) in enumerate(sizes.items(), 1):
    layers = range(1, len(values) + 1)
    panel.plot(layers, values, label=METHOD_LABELS[method], **plots.look(series))
panel.axhline(1, color="0.3", linewidth=0.8, linestyle="--", label="as large as the output")
panel.set(yscale="log", xlabel="attention layer", ylabel="R / the layer's output", xticks=layers)
plots.legend(figure)
report.figure(
    "pretrained_sizes",
    figure,
    "The root mean square of the token's term R over that of its layer's own output, in the "
    "starting weights: as published, and after calibrate.",
    images=f"up to {settings.calibration_images} from the validation split",
)

# %% [markdown]
# ## Fine-tuning
#
# All three start from the same weights, and get the same batches and the same recipe.

# %%
recipe = wording.recipe(settings)
report.table(
    "pretrained_recipe",
    [{"ingredient": name, "here": value} for name, value in recipe.items()],
    "How the three models were trained. Calibration replaces the token's σ.",
)
models = {m: [study.train(m, seed) for seed in settings.seeds] for m in METHOD_LABELS}

# %% [markdown]
# ## The attacks
#
# These are Table S1's. EoT PGD follows the gradient, averaged over draws of the tokens. OnePixel
# and Square see only the outputs, and noise is known to confuse them.

# %%
counts = {
    "clean": settings.count("clean_images"),
    "eot_pgd": settings.images,
    "eot_pgd20": settings.images,
    "onepixel": settings.query_images,
    "square": settings.query_images,
}
results = {
    (attack, method): [study.attack(model, attack, count) for model in models[method]]
    for attack, count in counts.items()
    for method in models
}

# %% [markdown]
# A gain under Square must therefore survive the `audit` notebook's adaptive black-box attack
# (`query_adaptive`), which allows for the noise. It takes longer than all the rest, so we skip it
# for a model that has learned too little to get a verdict.

# %%
for method, label in METHOD_LABELS.items():
    clean = min(run.accuracy for run in results["clean", method])
    # A dry run trains for too few steps to tell, so it counts every model.
    if method == "vanilla" or study.dry_run or has_learned(clean, study.classes):
        results["query_adaptive", method] = [
            study.attack(model, "query_adaptive", settings.count("query_audit_images"))
            for model in models[method]
        ]
    else:
        report.note(f"We skip {label}: it is only {clean:.1%} accurate with no attack at all.")

# %%
gains = Gains(results, METHOD_LABELS, study.classes)
accuracies = {key: verdicts.accuracy(*runs) for key, runs in results.items()}
report.table(
    "pretrained",
    [
        {"attack": ATTACKS[attack].label, "images": len(results[attack, "vanilla"][0].correct)}
        | {label: accuracies.get((attack, method)) for method, label in METHOD_LABELS.items()}
        for attack in gains.attacks
    ],
    f"Measured accuracy in percent at {wording.radius(settings.eps)}, over "
    f"{wording.counted(len(settings.seeds), 'training seed')}, with a 95% interval over images. "
    f"Square has {settings.queries:,} queries, and so has each part of the adaptive black-box "
    "attack. Compare rows only where they have as many images.",
)

# %% [markdown]
# ## Is there a gain?

# %%
caption = (
    f"Accuracy minus vanilla's after fine-tuning, in points, with a 95% interval over {gains.over}."
)
report.table("pretrained_gains", gains.gain_rows(), caption, {"measured": "+.1f"})
report.note(f"{verdicts.RULE} {gains.limits()}")
shown_counts = wording.span(row["images"] for row in gains.gain_rows())
report.figure("pretrained_gains", gains.figure(), caption, images=shown_counts)

# %%
for (attack, method), verdict in gains.verdicts.items():
    if attack in ("eot_pgd20", "square", "query_adaptive"):
        name = NAMES.get(attack, ATTACKS[attack].label)
        claim = f"{METHOD_LABELS[method]} gains under {name}, on these pretrained weights"
        report.verdict(claim, verdict.word, verdict.evidence)

# %% [markdown]
# ## Conclusion
#
# A model that starts out drowned may recover in a longer training, and other weights have other
# biases. So what happens to these weights says what to check in yours, and does not say what
# happened in the paper. `reit_core.term_sizes` measures any model in one pass (tutorial 6).

# %%
low, high = min(sizes["reit"], default=0), max(sizes["reit"], default=0)
change = wording.points(gains.verdicts["clean", "reit"].gain)
report.answer(
    f"As published, the token's term starts out {low:.3g} to {high:.3g} times as large as its "
    f"layer's output. After training, ReiT's clean accuracy minus vanilla's is {change}. "
    f"{gains.summary('reit_calibrated')}"
)

# %%
study.finish()
