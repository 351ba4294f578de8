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
# # Controls: is it the tokens, or just noise?
#
# The `audit` notebook asks how much of ReiT's gain survives attacks that are designed for a random
# model. This one asks where any gain comes from. It varies the attacker's effort, takes the parts
# of ReiT away one at a time, and compares ReiT with plain noise on the pixels.

# %% tags=["parameters"]
from reit_study import forget_settings

forget_settings(globals())  # so that a line deleted below no longer counts

# Shipped results are plotted. "quick" computes on bundled digits, in a minute or two.
profile = "cpu"  # quick, cpu, pretrained, deit or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # allow a long run for what is not shipped
fresh = False  # compute everything anew
# ... keeps the profile's value. Any other setting may be added here.
methods = ...
seeds = ...
eps = ...
audit_seeds = ...
audit_images = ...
query_audit_images = ...
sweep_images = ...
query_sweep_images = ...
audit_steps = ...
audit_draws = ...
queries = ...

# %%
from reit_study import open_study

study = open_study("controls", globals())
settings, report = study.settings, study.report

# %%
study.introduce(paper="Table S1 compares ReiT with vanilla, and with no simpler source of noise.")

# %%
from functools import partial
from itertools import product

import numpy as np
import torch

from reit_audit.auditing.figure import plot_query_curve, query_curve
from reit_audit.auditing.sentences import NAMES, Contest
from reit_audit.defences import PixelNoise, disagreement, match_strength
from reit_audit.verdicts import NO_VERDICT
from reit_core import entangled_term, token_mode
from reit_core.method.entangle import entangled_layers
from reit_study import METHODS, plots, verdicts, wording

# %% [markdown]
# ## The models
#
# They are Table S1's. **Vanilla** is adversarial training without tokens, and a method's *gain* is
# its accuracy minus vanilla's, in points.

# %%
# For a method of your own, put study.add_method("name", function) here (tutorial 7).
study.require_methods()
labels = METHODS | study.methods
rivals = [method for method in labels if method != "vanilla"]
audited_seeds = settings.seeds[: settings.audit_seeds]
models = {method: [study.train(method, seed) for seed in audited_seeds] for method in labels}
vanilla, reit = models["vanilla"][0], models["reit"][0]  # what needs one seed takes the first
few = min(settings.audit_images, settings.count("query_audit_images"))


def as_in_the_audit(model, attack):
    """That notebook's request, so that its result is shared."""
    counts = {
        "clean": settings.count("clean_images"),
        "square": settings.query_images,
        "query_adaptive": settings.count("query_audit_images"),
        "adaptive": settings.audit_images,
    }
    return study.attack(model, attack, counts[attack] and max(counts[attack], few)).head(few)


# %% [markdown]
# ## Transfer from another model
#
# This attacker never sees the tokens. They train a vanilla model of their own, attack that, and
# query ours only to choose among the images that they found.

# %%
surrogate = study.train("vanilla", seed=max(settings.seeds) + 1)
given = {"surrogates": [surrogate], "steps": settings.audit_steps, "draws": settings.audit_draws}
transferred = {
    method: [study.attack(model, "transfer", settings.audit_images, **given) for model in seeds]
    for method, seeds in models.items()
}
rows, judged = [], []
for method in rivals:
    clean = [as_in_the_audit(model, "clean") for model in models[method] + models["vanilla"]]
    sides = transferred[method], transferred["vanilla"]
    judged.append(verdict := verdicts.judge(*sides, clean=clean, classes=study.classes))
    report.verdict(f"{labels[method]} gains under transfer", verdict.word, verdict.evidence)
    rows.append(
        {"method": labels[method], "gain": verdict.gain, "verdict": verdict.word}
        | {"accuracy": verdicts.accuracy(*sides[0]), "images": len(sides[0][0].correct)}
    )
caption = (
    "The gain over vanilla in points, and the accuracy in percent, under images that were made on "
    f"another vanilla model. The gain's 95% interval is over {verdict.over}."
)
report.table("audit_transfer", rows, caption, {"gain": "+.1f"})
report.note(verdicts.limits(judged))

# %% [markdown]
# ## Accuracy against queries
#
# A dashed line far above the solid one of its colour means that stock Square is misled. The real
# gain is the gap between the solid lines.

# %%
black_box = {"square": "stock Square", "query_adaptive": "adaptive black-box attack"}
budgets = sorted({min(budget, settings.queries) for budget in (100, 1000, settings.queries)})


def by_budget(method):
    """For each budget of queries, each attack's result on the first training seed."""
    model, found = models[method][0], {}
    for budget in budgets[:-1]:
        found[budget] = {a: study.attack(model, a, few, n_queries=budget) for a in black_box}
    return found | {budgets[-1]: {attack: as_in_the_audit(model, attack) for attack in black_box}}


curves = {label: by_budget(method) for method, label in labels.items()}
figure, panel = plots.panels(height=3.4)
plot_query_curve(panel, query_curve(curves))
plots.legend(figure, columns=min(len(labels), 3))
caption = (
    f"Accuracy at {wording.radius(settings.eps)} under black-box attacks, by their budget of "
    "queries. Each budget is a run of its own, on the first training seed."
)
report.figure("audit_queries", figure, caption, images=f"{few:,}")
rows = [
    {"attack": f"{label}, {name}"}
    | {f"{budget}_queries": verdicts.accuracy(found[budget][attack]) for budget in budgets}
    for label, found in curves.items()
    for attack, name in black_box.items()
]
report.table("audit_queries", rows, caption, images=f"{few:,}")

# %% [markdown]
# ## More draws, a larger ε, and more tries
#
# - If the tokens made gradients noisy, averaging more draws would help the attacker.
# - If they helped only against small or large changes, the curves over ε would part.
# - An attacker who sends one image again and again wins on any unlucky draw.

# %%
repeats, tries = [1, 2, 4, 8], range(1, settings.draws + 1)
radii = [share * settings.eps for share in (0, 0.5, 1, 1.5, 2) if share * settings.eps < 1]
levels = [255 * radius for radius in radii]

figure, (by_draws, by_radius, by_tries) = plots.panels(3)
for series, (method, label) in enumerate(labels.items()):
    model = models[method][0]
    worst = as_in_the_audit(model, "adaptive")
    found = [study.attack(model, "eot_pgd", few, eot_iter=count) for count in repeats]
    plots.curve(by_draws, repeats, [verdicts.accuracy(run) for run in found], label, series)
    found = [study.attack(model, "eot_pgd", few, eps=radius) for radius in radii]
    plots.curve(by_radius, levels, [verdicts.accuracy(run) for run in found], label, series)
    survivors = [verdicts.percent(worst.after_resubmissions(count)) for count in tries]
    plots.curve(by_tries, tries, survivors, label, series, markevery=3)
by_draws.set(xlabel="draws for each gradient", xticks=repeats, ylabel="accuracy (%)")
by_radius.set(xlabel="ε (1/255)", xticks=levels)
by_tries.set(xlabel="submissions of one image")
by_tries.locator_params("x", integer=True)
plots.legend(figure)
report.figure(
    "audit_curves",
    figure,
    "Accuracy under EoT PGD-10 as it gets more draws (left) and a larger ε (middle), and as the "
    "adaptive white-box attack's image is sent again (right). Bands are 95% intervals.",
    images=f"{few:,}",
)

# %% [markdown]
# ## Do the tokens scatter the gradient?
#
# ReiT's search makes the gradient of the *token's term* under $r_2$ oppose that under $r_1$. But an
# attacker follows the gradient of the *whole model*. If two draws give nearly the same one, the
# tokens hide little, and there is little for EoT to average away.


# %%
def gradient_cosines(model, images):
    """Between two draws, for the loss of the class that the mean-field model predicts."""
    with token_mode(model, "mean"):
        predicted = model(images).argmax(1)
    images = images.clone().requires_grad_()
    losses = [torch.nn.functional.cross_entropy(model(images), predicted) for _ in range(2)]
    first, second = (torch.autograd.grad(loss, images)[0].flatten(1).double() for loss in losses)
    return torch.cosine_similarity(first, second, eps=1e-300).tolist()


figure, panel = plots.panels(height=2.8)
arms = {"ReiT (r₁ or r₂)": reit, "r₁ only": reit.at_inference(mode="single")}
for series, (label, model) in enumerate(arms.items(), 1):
    cosines = np.sort(study.measure(gradient_cosines, model))[::-1]
    style = {"color": plots.COLOURS[series], "linestyle": "-" if series == 1 else "--"}
    label = f"{label}: median cosine {np.median(cosines):.4f}"
    panel.plot(1 - cosines, np.linspace(0, 100, len(cosines)), label=label, **style)
panel.set(xscale="log", xlabel="1 − cosine between the input gradients of two draws")
panel.set(ylabel="images at or below (%)")
plots.legend(figure)
report.figure(
    "audit_gradients",
    figure,
    "How far the model's input gradient turns between two draws of the tokens, over images. 0 "
    "would be equal gradients, and 1 unrelated ones.",
    images=f"{len(cosines)} from the validation split",
)

# %% [markdown]
# ## Simpler sources of noise
#
# The cheapest random defence adds Gaussian noise to the pixels of a vanilla model. For a fair
# contest it must cost as much on clean images, so we set its size on validation images until two
# draws disagree as often as the method's do.
#
# The other controls take one thing away from ReiT:
#
# - Its *mean field* has the same weights, with the noise replaced by its mean.
# - "r₁ only" has no search for a second token.
# - The search also changes the size of the term $R$, so one more control gives $r_1$'s that size.


# %%
def matching_noise(vanilla, reit, images):
    """The deviation of pixel noise under which two draws disagree as often as the method's do."""
    noisy, cost = partial(PixelNoise, vanilla), partial(disagreement, images=images)
    wanted = cost(reit)
    noise = match_strength(noisy, cost, wanted)
    return {"noise": noise, "reit": wanted, "vanilla": cost(noisy(noise))}


@torch.no_grad()
def size_of_the_pair(model, images):
    """For each layer, the root mean square of R at inference over that with r₁ alone."""
    energy = {"paired": [], "single": []}

    def record(layer, inputs):
        term = entangled_term(layer.qkv, layer.num_heads, inputs[0], layer.draw.values)
        energy[mode].append(term.square().mean())

    hooks = [layer.register_forward_pre_hook(record) for layer in entangled_layers(model)]
    for mode in 8 * list(energy):
        with token_mode(model, mode):
            model(images)
    paired, single = (
        torch.stack(values).view(-1, len(hooks)).mean(0) for values in energy.values()
    )
    return (paired / single).sqrt().tolist()


# %%
columns = {"clean": "clean", "eot_pgd": "EoT PGD-10", "square": "stock Square"}
if settings.count("query_sweep_images"):
    columns["query_adaptive"] = "adaptive black-box"
leads = {a: f"{columns[a].removeprefix('stock ')}_minus_ReiT's" for a in list(columns)[2:]}
noise_for = {m: "vanilla with pixel noise" + f" for {labels[m]}" * (m != "reit") for m in rivals}
budget = min(1000, settings.queries)


def attacked(model, attack):
    count = (
        settings.count("query_sweep_images")
        if attack == "query_adaptive"
        else settings.sweep_images
    )
    return study.attack(model, attack, count, **{"n_queries": budget} if attack == "square" else {})


factors = study.measure(size_of_the_pair, reit) if settings.std else None
scaled = factors and f" The pair's R is {min(factors):.1f} to {max(factors):.1f} times r₁'s."
caption = (
    "Measured accuracy in percent of each method and of simpler models, on the first training "
    f"seed. Stock Square has {budget:,} queries here.{scaled or ''}"
)
controls = {label: models[method][0] for method, label in labels.items()} | {
    "ReiT's mean field": reit.at_inference(mode="mean"),
    "r₁ only": reit.at_inference(mode="single"),
    "r₁ only, at the pair's size": reit.at_inference(mode="single", gains=factors),
    "adding the token itself": reit.at_inference(inference="token"),
}
for method in rivals:
    match = study.measure(matching_noise, vanilla, models[method][0])
    controls[noise_for[method]] = vanilla.at_inference(input_noise=match["noise"])
    caption += (
        f" Pixel noise of {255 * match['noise']:.1f}/255 makes two draws disagree on "
        f"{match['vanilla']:.1%} of the images, and {labels[method]} on {match['reit']:.1%}."
    )
tried = {label: {a: [attacked(model, a)] for a in columns} for label, model in controls.items()}
rows = []
for label, found in tried.items():
    over_reit = Contest(label, found, tried["ReiT"])
    row = {"control": label} | {columns[a]: verdicts.accuracy(*found[a]) for a in columns}
    rows.append(row | {leads[a]: over_reit.gain(a) for a in leads if label != "ReiT"})
sizes = ", ".join(f"{len(found[a][0].correct):,} for {columns[a]}" for a in columns)
formats = dict.fromkeys(leads.values(), "+.1f")
report.table("audit_controls", rows, caption, formats, images=sizes)

# %%
over_noise, rows, judged = {}, [], []
for method, attack in product(rivals, leads):
    label, ours, noisy = labels[method], tried[labels[method]], tried[noise_for[method]]
    contest = Contest(label, ours, tried["vanilla"])
    over_noise[method] = contest.over_control(noisy)
    clean = ours["clean"] + noisy["clean"]
    verdict = verdicts.judge(ours[attack], noisy[attack], clean=clean, classes=study.classes)
    word, evidence = verdict.word, verdict.evidence
    if contest.is_hollow_lead(attack, noisy):
        word = NO_VERDICT
        evidence += " The noise does no better than no defence, so beating it shows nothing."
    judged.append(verdict)
    claim = f"{label} gains over pixel noise of the same clean cost, under {NAMES[attack]}"
    report.verdict(claim, word, evidence)
    row = {"method": label, "attack": columns[attack], "lead": verdict.gain, "verdict": word}
    rows.append(row | {"images": len(ours[attack][0].correct)})
caption = (
    "Each method's accuracy minus that of vanilla with pixel noise, in points. The 95% "
    f"interval is over {verdict.over}."
)
report.table("audit_pixel_noise", rows, caption, {"lead": "+.1f"})
report.note(verdicts.limits(judged))

# %% [markdown]
# ## Conclusion
#
# The tokens earn their cost only where they beat the pixel noise.

# %%
last = rows[-1]
report.answer(
    f"{' '.join(over_noise.values())} Under {NAMES[attack]}, {last['method']}'s accuracy minus the "
    f"noise's is {wording.points(last['lead'])}."
)

# %%
study.finish()
