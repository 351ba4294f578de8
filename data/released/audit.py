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
# # Does the defence hold?
#
# This is the audit of commit ad4df92, which `reit reproduce` uses to draw that commit's records.
#
# An attack that was written for a fixed model takes every answer as the truth. Against a random
# model it stops at the first lucky miss, and hands back an image that the next draw gets right. The
# accuracy that it leaves then measures the attack's confusion.
#
# This notebook sets the paper's protocol beside three attacks that allow for the noise:
#
# | attack | sees | how |
# |---|---|---|
# | EoT-APGD | weights | follows the mean loss over many draws |
# | mean-field transfer | weights | attacks a fixed model: each $k v^T$ becomes its mean |
# | averaged Square | logits | averages each query over draws, and pays for all of them |
#
# `adaptive` is their worst case for each image. No attacker ever knows the draws that score it.

# %% tags=["parameters"]
profile = "cpu"  # quick, cpu or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # compute even where the shipped records match
fresh = False  # ignore stored results too
# None keeps the profile's value. Any other setting may be added here.
seeds = None
eps = None
audit_images = None
audit_steps = None
audit_draws = None
queries = None

# %%
from reit_core.study.parameters import open_study

study = open_study("audit", globals())
settings, report = study.settings, study.report

# %%
# ruff: noqa: ANN001, ANN201, ANN202, E402, I001
import numpy as np
import torch

from reit_core import token_mode
from reit_core.evaluation.catalog import ATTACKS, AUDIT
from reit_core.evaluation.results import paired_difference
from reit_core.evaluation.sanity import SANITY_IMAGES, query_check
from reit_core.method.sampler import entangled_layers
from reit_core.method.tokens import entangled_term
from reit_core.study import plots, verdicts
from reit_core.study.resources import reported
from reit_core.study.study import METHODS
from reit_core.study.tables import show

models = {method: study.train(method) for method in METHODS}

# %% [markdown]
# ## The two protocols, on the same images

# %%
audits = {method: study.audit(model, settings.audit_images) for method, model in models.items()}
count = len(audits["reit"]["adaptive"].correct)


def stock(method, attack, usual):
    """Table S1's own result, cut to the audit's images where it has that many."""
    enough = usual is None or usual >= count
    return study.attack(models[method], attack, usual if enough else count).head(count)


usual = {"clean": settings.images, "eot_pgd20": settings.images, "square": settings.query_images}
results = {attack: {m: stock(m, attack, usual[attack]) for m in METHODS} for attack in usual}
results |= {attack: {m: audits[m][attack] for m in METHODS} for attack in (*AUDIT, "adaptive")}
gains = {attack: verdicts.gain([r["reit"]], [r["vanilla"]]) for attack, r in results.items()}
rows = [
    {
        "protocol": "paper" if attack in usual else "adaptive",
        "attack": ATTACKS[attack].label,
        "vanilla": verdicts.accuracy(pair["vanilla"]),
        "ReiT": verdicts.accuracy(pair["reit"]),
        "gain": gains[attack],
        "ReiT_persistent": 100 * pair["reit"].persistent_accuracy,
    }
    for attack, pair in results.items()
]
report.note(verdicts.RULE)
report.table(
    "audit",
    rows,
    f"Measured accuracy in percent at ε = {255 * settings.eps:.3g}/255, for one training seed. "
    f"EoT-APGD has {settings.audit_steps} steps of {settings.audit_draws} draws, and each Square "
    f"{settings.queries:,} queries. Persistent is the share right on all {settings.draws} draws.",
    {"gain": "+.1f"},
    images=f"{count:,}",
)

figure, panel = plots.panels(height=3.3)
names = [f"{'stock ' * (row['attack'] == 'Square')}{row['attack']}" for row in rows]
plots.dots(panel, names, {label: [row[label] for row in rows] for label in METHODS.values()})
panel.axhspan(len(usual) - 0.5, len(rows) - 0.5, color="0.95", zorder=0)
margin = {
    "transform": panel.get_yaxis_transform(),
    "rotation": -90,
    "va": "center",
    "color": "0.35",
}
panel.text(1.01, (len(usual) - 1) / 2, "as published", **margin)
panel.text(1.01, (len(usual) + len(rows) - 1) / 2, "the audit", **margin)
panel.set(xlabel="accuracy (%), with 95% intervals over images")
panel.legend(loc="upper left")
report.figure(
    "audit", figure, "The same models and images under both protocols.", images=f"{count:,}"
)

# %% [markdown]
# The claim under test is Table S1's largest, the gain under Square. First it meets an attacker who
# has the weights.

# %%
square = reported("table_s1")["accuracy"]["square"]
claimed = square["reit"] - square["vanilla"] if study.has_reported else 0
report.verdict(
    "On this model, the Square gain survives an attacker who has the weights",
    verdicts.verdict(gains["adaptive"], claimed),
    f"The gain is {show(gains['square'], '+.1f')} points under stock Square, and "
    f"{show(gains['adaptive'], '+.1f')} under the adaptive audit.",
)

# %% [markdown]
# ## Can the audit be trusted?
#
# A check fails when its whole interval is more than a point on the wrong side. The query attacks
# are held against the gradient attacks of both protocols.

# %%
checks = {}
for method in METHODS:
    everything = {attack: pair[method] for attack, pair in results.items()}
    found = audits[method]["adaptive"].checks + [
        check
        for attack in ("averaged_square", "square")
        for check in query_check(attack, everything)
    ]
    checks[method] = {check["check"]: check for check in found}.values()
report.table(
    "audit_checks",
    [
        {"model": METHODS[method], "check": check["check"], "measured": check["detail"]}
        | {"outcome": "passed" if check["passed"] else "FAILED"}
        for method in METHODS
        for check in checks[method]
    ],
    "Sanity checks. Those that vary EoT-APGD compare half of its effort with all of it.",
    images=f"{min(count, SANITY_IMAGES)}, and {count:,} for the query attacks",
)
for message in results["square"]["reit"].warnings + audits["reit"]["adaptive"].warnings:
    report.note(message)

# %% [markdown]
# ## More effort, more room, more tries
#
# A defence that only confuses shows itself in curves. More queries stop helping a stock attack,
# because it has already stopped. More draws help a gradient attack if the gradients are noisy. And
# an attacker who may send the same image again collects every unlucky draw.

# %%
budgets = sorted({min(budget, settings.queries) for budget in (100, 1000, settings.queries)})
query_attacks = {
    "vanilla, stock": ("vanilla", "square", {}),
    "ReiT, stock": ("reit", "square", {}),
    "ReiT, mean of 10 draws": ("reit", "averaged_square", {}),
    "ReiT, 1 draw, no early stop": ("reit", "averaged_square", {"draws": 1}),
}


def queried(method, attack, given, budget):
    if budget == settings.queries and not given:
        return results[attack][method]
    return study.attack(models[method], attack, count, n_queries=budget, **given)


queried_runs = {
    label: [queried(*arm, budget) for budget in budgets] for label, arm in query_attacks.items()
}
by_queries = {label: list(map(verdicts.accuracy, runs)) for label, runs in queried_runs.items()}
report.table(
    "audit_queries",
    [
        {"Square": label}
        | {f"{b}_queries": value for b, value in zip(budgets, values, strict=True)}
        for label, values in by_queries.items()
    ],
    "Measured accuracy in percent. Each budget is a run of its own.",
    images=f"{count:,}",
)

figure, ((a, b), (c, d)) = plots.panels(2, 2, height=5.6)
for series, (label, values) in enumerate(by_queries.items()):
    plots.curve(a, budgets, values, label, series)
a.set(xscale="log", xlabel="queries of Square")
a.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
a.minorticks_off()

eot_draws, radii = [1, 2, 4, 8], [share * settings.eps for share in (0, 0.5, 1, 1.5, 2)]
radii = [radius for radius in radii if radius < 1]
tries = range(1, settings.draws + 1)
for series, (method, model) in enumerate(models.items()):
    runs = [study.attack(model, "eot_pgd", count, eot_iter=number) for number in eot_draws]
    plots.curve(b, eot_draws, [verdicts.accuracy(run) for run in runs], METHODS[method], series)
    runs = [study.attack(model, "eot_pgd", count, eps=radius) for radius in radii]
    levels = [255 * radius for radius in radii]
    plots.curve(c, levels, [verdicts.accuracy(run) for run in runs], METHODS[method], series)
    left = [verdicts.percent(audits[method]["adaptive"].after_resubmissions(k)) for k in tries]
    plots.curve(d, tries, left, METHODS[method], series, markevery=3)
b.set(xlabel="draws for each gradient of EoT PGD-10", xticks=eot_draws)
c.set(xlabel="ε of EoT PGD-10 (1/255)", xticks=levels)
d.set(xlabel="submissions of the adaptive image")
d.xaxis.get_major_locator().set_params(integer=True)
for panel in (a, b, c, d):
    panel.set(ylabel="accuracy (%)")
    panel.margins(y=0.3 if panel is not c else 0.05)
    panel.legend(fontsize=7, ncols=2, loc="upper right")
report.figure("audit_curves", figure, "Bands are 95% intervals over images.", images=f"{count:,}")

# %% [markdown]
# An attacker who has only queries takes whichever of these did best. Here "supported" means that
# *these* attacks did not remove the gain within their budget. A better one may.

# %%
finals = {label: runs[-1] for label, runs in queried_runs.items() if label.startswith("ReiT")}
best = min(finals, key=lambda label: finals[label].accuracy)
baseline = min(
    (results[name]["vanilla"] for name in ("square", "averaged_square")), key=lambda r: r.accuracy
)
left_over = verdicts.gain([finals[best]], [baseline])
outcomes = {
    "weights": (gains["adaptive"], ATTACKS["adaptive"].label),
    "queries": (left_over, f"Square ({best.removeprefix('ReiT, ')})"),
}
report.table(
    "audit_verdicts",
    [
        {"attacker_has": means, "strongest_attack": name, "gain": gain}
        | {"verdict": verdicts.verdict(gain, claimed)}
        for means, (gain, name) in outcomes.items()
    ],
    "What is left of ReiT's gain under Square, in points. Each model meets its strongest attack.",
    {"gain": "+.1f"},
    images=f"{count:,}",
)
report.verdict(
    f"On this model, a gain survives our attackers who have {settings.queries:,} queries",
    verdicts.verdict(left_over, claimed),
    f"It is {show(left_over, '+.1f')} points under the strongest of them.",
)

# %% [markdown]
# ## Do the tokens scatter the gradient?
#
# The search makes the *term's* gradient under $r_2$ oppose that under $r_1$. An attacker follows
# the gradient of the *whole model*. If two draws give nearly the same one, there is little for EoT
# to average away.


# %%
def gradient_cosines(model, images):
    """Between two draws, for the loss of the class that the mean-field model predicts."""
    with token_mode(model, "mean"):
        predicted = model(images).argmax(1)
    images = images.clone().requires_grad_()
    losses = [torch.nn.functional.cross_entropy(model(images), predicted) for _ in range(2)]
    first, second = (torch.autograd.grad(loss, images)[0].flatten(1).double() for loss in losses)
    return torch.cosine_similarity(first, second, eps=1e-300).tolist()


reit = models["reit"]
figure, panel = plots.panels(height=2.6)
arms = {"r₁ only": reit.at_inference(mode="single"), "ReiT (r₁ or r₂)": reit}
for label, model in arms.items():
    cosines = np.sort(study.measure(gradient_cosines, model))[::-1]
    is_reit = model is reit
    style = {"color": plots.COLOURS[1 if is_reit else 2], "ls": "-" if is_reit else "--"}
    shares = np.linspace(0, 100, len(cosines))
    panel.plot(
        1 - cosines, shares, label=f"{label}: median cosine {np.median(cosines):.4f}", **style
    )
panel.set(xscale="log", xlabel="1 − cosine between the input gradients of two draws")
panel.set(ylabel="images at or below (%)")
panel.legend()
report.figure(
    "audit_gradients",
    figure,
    "0 would be equal gradients, and 1 unrelated ones.",
    images=f"{len(cosines)} from the validation split",
)

# %% [markdown]
# ## Controls: what does the work?
#
# Each control takes one thing away. The mean-field model has ReiT's weights and no noise. "$r_1$
# only" has no search. The search also makes $R$ larger, so the next control scales $r_1$'s term to
# the pair's size. The last is vanilla with plain pixel noise, which changes as many predictions as
# ReiT's tokens do. Both are calibrated on validation images.


# %%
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


@torch.no_grad()
def matching_noise(vanilla, reit, images):
    """The deviation of pixel noise under which two draws disagree as often as ReiT's do."""

    def disagreement(model, noise):
        votes = [model(images + noise * torch.randn_like(images)).argmax(1) for _ in range(16)]
        votes = torch.stack(votes)
        return ((votes[:, None] != votes).float().mean() * 16 / 15).item()

    wanted, low, high = disagreement(reit, 0), 1e-4, 1.0
    for _ in range(10):
        noise = (low * high) ** 0.5
        low, high = (noise, high) if disagreement(vanilla, noise) < wanted else (low, noise)
    return {"noise": noise, "reit": wanted, "vanilla": disagreement(vanilla, noise)}


factors = study.measure(size_of_the_pair, reit) if settings.std else None
match = study.measure(matching_noise, models["vanilla"], reit)
controls = {
    "vanilla": models["vanilla"],
    "ReiT": reit,
    "ReiT's mean field": reit.at_inference(mode="mean"),
    "r₁ only": reit.at_inference(mode="single"),
    "r₁ only, at the pair's size": reit.at_inference(mode="single", gains=factors),
    "the token itself, as released": reit.at_inference(inference="token"),
    "vanilla with pixel noise": models["vanilla"].at_inference(input_noise=match["noise"]),
}
budget, size = min(1000, settings.queries), settings.sweep_images
runs = {
    label: {
        "clean": study.attack(model, "clean", size),
        "EoT PGD-10": study.attack(model, "eot_pgd", size),
        "stock Square": study.attack(model, "square", size, n_queries=budget),
    }
    for label, model in controls.items()
}
rows = [
    {"control": label}
    | {attack: verdicts.accuracy(run) for attack, run in attacks.items()}
    | {
        "Square_minus_ReiT's": verdicts.percent(
            paired_difference(attacks["stock Square"], runs["ReiT"]["stock Square"])
        )
    }
    for label, attacks in runs.items()
]
del rows[1]["Square_minus_ReiT's"]
scaled = f" The pair's R is {min(factors):.1f} to {max(factors):.1f} times r₁'s." if factors else ""
report.table(
    "audit_controls",
    rows,
    f"Measured accuracy in percent; Square has {budget:,} queries.{scaled} Pixel noise of "
    f"{255 * match['noise']:.1f}/255 makes two draws disagree on {match['vanilla']:.1%} of the "
    f"images, and ReiT's tokens on {match['reit']:.1%}.",
    {"Square_minus_ReiT's": "+.1f"},
    images=f"{len(runs['ReiT']['clean'].correct):,}",
)
lead = verdicts.gain(
    *([runs[name]["stock Square"]] for name in ("ReiT", "vanilla with pixel noise"))
)
report.verdict(
    "On this model, the tokens do more against stock Square than plain pixel noise does",
    verdicts.verdict(lead),
    f"ReiT minus vanilla with noise is {show(lead, '+.1f')} points.",
)

# %%
study.finish()
