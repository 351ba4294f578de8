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
# # The audit: does the gain survive adaptive attacks?
#
# ReiT's largest reported gain is under Square, a *black-box* attack, which sees only a model's
# outputs. Square was written for models that always give the same answer for the same image, and
# ReiT's answer is random. So the gain may be robustness, or it may be a failure of the attack.
#
# This notebook runs *adaptive* attacks, which are designed for a random model, on the same models.
# That is the standard test of a random defence (Athalye et al., 2018; Tramèr et al., 2020).

# %% [markdown] tags=["jupyter-only"]
# With unchanged settings, this notebook plots our shipped results on the paper's model and computes
# nothing. Set `profile = "cpu"` for a fuller audit of a small model, `profile = "quick"` to compute
# on bundled digits in a minute or two, or `recompute = True` to repeat our run. The last four
# sections before the conclusion belong to the fuller audit, so on the paper's model their cells
# show nothing. The picture of Square's queries also needs a run that computes.

# %% tags=["parameters"]
from reit_study import forget_settings

forget_settings(globals())  # so that a line deleted below no longer counts

profile = "deit"  # quick, cpu, pretrained, deit or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # compute even where the shipped records match
fresh = False  # ignore stored results too
# ... keeps the profile's value. Any other setting may be added here.
methods = ...
seeds = ...
eps = ...
audit_seeds = ...
audit_images = ...
query_audit_images = ...
query_sweep_images = ...
audit_steps = ...
audit_draws = ...
queries = ...

# %%
from reit_study import open_study

study = open_study("audit", globals())
settings, report = study.settings, study.report

# %%
study.introduce(
    paper="Under Square with 5,000 queries, a pretrained DeiT-T on CIFAR-10 is 72.71% accurate "
    "without the tokens and 79.69% with them: a gain of +6.98 points."
)
report.room_for_the_lead()

# %%
import re
from functools import partial
from itertools import product

import numpy as np
import torch

from reit_audit import ATTACKS, worst_case
from reit_audit.auditing.queries import plot_query_curve, query_curve
from reit_audit.auditing.sentences import NAMES, Contest
from reit_audit.defences import PixelNoise, disagreement, match_strength
from reit_audit.results import number
from reit_audit.sanity import SANITY_IMAGES, query_check
from reit_audit.target import margin
from reit_audit.verdicts import NO_VERDICT, has_learned
from reit_core import entangled_term, token_mode
from reit_core.method.entangle import entangled_layers
from reit_study import METHODS, example, gains_by_seed, pictures, plots, reported, verdicts, wording
from reit_study.report import story
from reit_study.report.trace import closest_calls, luckiest, square_trace

# %% [markdown]
# ## The gain to be explained
#
# We take Table S1's models and its results. **Vanilla** is adversarial training without tokens. A
# method's *gain* is its accuracy minus vanilla's, in points. An attack that runs as published is
# called *stock*. Every method in the setting `methods` is audited beside vanilla and ReiT.

# %%
# For a method of your own, put study.add_method("name", function) here (tutorial 7).
study.require_methods()
labels, full = METHODS | study.methods, settings.full_audit
rivals = [method for method in labels if method != "vanilla"]
audited_seeds = settings.seeds[: settings.audit_seeds]
models = {method: [study.train(method, seed) for seed in audited_seeds] for method in labels}
vanilla, reit = models["vanilla"][0], models["reit"][0]  # what needs one seed takes the first


def on_every_model(attack, count, **options):
    """For the attack and for each of its parts: by method, a result for each training seed."""
    found = {}
    for method in labels:
        for model in models[method]:
            for part, result in study.audit(model, count, attack, **options).items():
                found.setdefault(part, {}).setdefault(method, []).append(result)
    return found


def from_table_s1(attack, count):
    """Its first images. A full audit attacks more of them if Table S1 has too few."""
    wanted = settings.query_audit_images
    found = on_every_model(attack, max(count, wanted) if full and count else count)[attack]
    return {method: [result.head(wanted) for result in found[method]] for method in labels}


stock = {
    "clean": from_table_s1("clean", settings.clean_images or settings.images),
    "eot_pgd20": from_table_s1("eot_pgd20", settings.images),
    "square": from_table_s1("square", settings.query_images),
}

# %% [markdown]
# ## The adaptive black-box attack (`query_adaptive`)
#
# Like Square, this attack sees only the outputs. Its three parts take turns on the images that are
# not yet broken, and the worst result for each image counts. Each part has as many queries as
# Square, and none stops at the first wrong prediction.
#
# | part | how it allows for the noise |
# |---|---|
# | wide probes | queries with changes that are larger than the noise, and solves for the gradient |
# | averaged Square | repeats each query ten times, and counts all ten |
# | Square without early stop | never trusts a wrong answer, but can still stall |
#
# What matters is the size of the attacker's change compared with the noise (Qin et al., 2021).
# Averaging n answers improves that ratio by √n, and a change that is n times as large improves it
# by n. So the wide probes change an image by more than ε while they explore, though the image that
# they return is within ε. A defender might notice such queries, so the settings `full_audit` and
# `audit_in_ball` also run the attack with every query within ε.

# %%
queried = on_every_model("query_adaptive", settings.query_audit_images)
others = {}
if full or settings.audit_in_ball:
    in_ball = on_every_model("query_adaptive", settings.audit_images, in_ball=True)
    others["in_ball"] = in_ball["query_adaptive"]

# %% [markdown]
# ## The adaptive white-box attack (`adaptive`)
#
# This attack has the weights. It knows how the tokens are drawn, but not the draw that will score
# its image. It runs APGD (Croce and Hein, 2020), a gradient attack that sets its own step size, in
# two ways:
#
# | part | how it allows for the noise |
# |---|---|
# | EoT-APGD | follows the mean loss over many draws (expectation over transformation) |
# | mean-field transfer | attacks a deterministic model, in which each $R$ is replaced by its mean |
#
# Whoever has the weights can also run every other attack. So we report the worst result, image by
# image, of these two and of all the other attacks in this notebook.

# %%
with_weights = on_every_model("adaptive", settings.audit_images)

if full:  # an attacker who trains a vanilla model, and queries ours only to choose among 4 images
    surrogate = study.train("vanilla", seed=max(settings.seeds) + 1)
    effort = {"steps": settings.audit_steps, "draws": settings.audit_draws}
    transfer = on_every_model("transfer", settings.audit_images, surrogates=[surrogate], **effort)
    others["transfer"] = transfer["transfer"]

runs = stock | with_weights | queried | others  # by attack and method, a result for each seed


def results_of(method):
    return {attack: found[method] for attack, found in runs.items() if method in found}


def size(attack):
    return len(runs[attack]["vanilla"][0].correct)


def worst_of_all(method):
    """For each training seed. An attack that met fewer images than `adaptive` is left out."""
    found, count = results_of(method), size("adaptive")
    own = found.pop("adaptive")
    rest = [
        each for name, each in found.items() if name != "clean" and len(each[0].correct) >= count
    ]
    return [worst_case([run.head(count) for run in seed]) for seed in zip(own, *rest, strict=True)]


runs["adaptive"] = {method: worst_of_all(method) for method in labels}

# %% [markdown]
# ## What is left of the gain?
#
# The figure at the top of the page has the gain under stock Square and under both adaptive attacks.

# %%
contests = {m: Contest(labels[m], results_of(m), results_of("vanilla")) for m in rivals}
square = reported("table_s1")["accuracy"]["square"]
claimed = square["reit"] - square["vanilla"] if study.has_reported else None

this_run = story.Model(
    data=study.data_name,
    name=wording.backbone(settings.backbone).partition(" (")[0],
    seeds=len(audited_seeds),
    gains={c.name: [c.gain(attack) for attack in story.ATTACKERS] for c in contests.values()},
    images=[size(attack) for attack in story.ATTACKERS],
)
on_deit = [story.shipped("deit")] if study.has_reported and settings.profile != "deit" else []
report.lead_figure(
    "audit_gains",
    story.figure([*on_deit, this_run], claimed),
    "The gain under the paper's attack and under two adaptive attacks. Bars are 95% intervals, and "
    "with one seed they are about those two trained models. A gain that comes from robustness "
    "stays as the attack gets stronger.",
    data="",  # each panel names its own
    model="",
    profile="deit and " * len(on_deit) + settings.profile,
)

# %% [markdown]
# The verdicts follow Table S1's rule, with one addition. A gain that is statistically significant,
# but less than half of the gain under stock Square, is called "mostly lost".

# %%
titles = NAMES | {
    "in_ball": f"{NAMES['query_adaptive']} with every query within ε",
    "transfer": "transfer from an independent model",
}
means = {
    "adaptive": "weights",
    "query_adaptive": "queries",
    "in_ball": "queries inside the ε ball",
    "transfer": "a model of their own",
}
rows = []
for method, attack in product(rivals, ["adaptive", "query_adaptive", *others]):
    sides = runs[attack][method], runs[attack]["vanilla"]
    verdict = verdicts.judge(
        *sides,
        clean=runs["clean"][method] + runs["clean"]["vanilla"],
        classes=study.classes,
        reported=claimed if method == "reit" else None,
        same_model=study.is_the_papers,
        under_square=contests[method].gain("square"),
    )
    share = contests[method].share_left(attack)
    left = "" if share is None else f" {share:.0%} of the gain under stock Square is left."
    claim = f"{labels[method]} keeps its gain under {titles[attack]}"
    report.verdict(claim, verdict.word, verdict.evidence + left)
    row = {"method": labels[method], "attack": titles[attack].removeprefix("the ")}
    row |= {"attacker_has": means[attack], "images": size(attack), "gain": verdict.gain}
    if len(audited_seeds) > 1:
        row["by_seed"] = gains_by_seed(*sides)
    row["verdict"] = str(verdict)
    rows.append(row if share is None else row | {"share_left": share})
report.table(
    "audit_verdicts",
    rows,
    f"The gain that is left under each attack, in points, with a 95% interval over {verdict.over}. "
    "A statistically significant gain is also given as a share of the gain under stock Square.",
    {"gain": "+.1f", "share_left": ".0%"},
    seeds=str(len(audited_seeds)),
)

# %% [markdown]
# ## Why stock Square fails on a random model
#
# An image's *margin* is the lead of its true class over the best other class, so below zero the
# model is wrong. Square (Andriushchenko et al., 2020) repaints one small square at a time, and
# keeps the change if the margin fell. Noise misleads it in two ways:
#
# - **It stalls.** One query moves the margin by less than the noise does. After one margin that was
#   low by chance, Square rejects the changes that really help.
# - **It stops too early.** At the first wrong answer, Square ends its search and asks the model
#   once more. If that answer was luck, the next one is right. Square then returns the *clean*
#   image, as it does whenever it has failed, and the clean image is what gets scored.

# %% [markdown] tags=["optional"]
# So we count the scored images that are the clean ones.

# %%
handed_back = {
    method: float(np.mean([result.unchanged for result in seeds]))
    for method, seeds in runs["square"].items()
    if all(result.unchanged is not None for result in seeds)  # older records lack the count
}
if handed_back.keys() == labels.keys():
    report.table(
        "audit_square",
        [
            {"model": label, "accuracy": verdicts.accuracy(*runs["square"][method])}
            | {"gain": contests[method].gain("square") if method in rivals else None}
            | {"clean_images_returned": handed_back[method]}
            for method, label in labels.items()
        ],
        "Accuracy in percent under stock Square, the gain over vanilla in points, and the share of "
        "scored images that Square returned unchanged. On a random model, this gain may be the "
        "attack's failure.",
        {"gain": "+.1f", "clean_images_returned": ".0%"},
        images=f"{size('square'):,}",
    )

# %% [markdown] tags=["optional"]
# Here is one image under the same weights, with the noise replaced by its mean and as it is.

# %%
if full and reit.path:  # this needs the weights and the images, which records do not hold
    with example(study, {"ReiT": reit}) as shown, torch.no_grad():
        model, traced = shown.models["ReiT"], min(settings.queries, 300)
        x, y = closest_calls(model, shown.images, shown.labels)
        with token_mode(model, "mean"):
            quiet = square_trace(model, x, y, shown.eps, traced)
        noisy = square_trace(model, x, y, shown.eps, traced)
        image = luckiest(quiet, noisy)
        handed_in = noisy.handed_in[image].expand(200, -1, -1, -1)
        asked_again = margin(model(handed_in), y[image].expand(200))

    report.figure(
        "audit_margins",
        pictures.margins(quiet, noisy, image, asked_again),
        "Stock Square on one image, chosen to show a lucky stop. Without noise (left), the best "
        "answer is the truth. With noise (middle), it runs ahead of the truth. On the right are "
        "200 fresh margins of the image that Square then returns.",
        **shown.about,
    )

# %% [markdown]
# ## Every attack
#
# These are the accuracies behind the gains.

# %%
groups = {
    "stock": list(stock),
    "black-box": ["averaged_square", "wide_probes", "query_adaptive", "in_ball"],
    "transfer": ["transfer"],
    "white-box": ["eot_apgd", "mean_field", "adaptive"],
}
names = {name: attack.label for name, attack in ATTACKS.items()}
names |= {name: NAMES[name].removeprefix("the ") for name in ("query_adaptive", "adaptive")}
names |= {"in_ball": "the same, every query within ε", "transfer": "from an independent model"}
gain_of = {method: "gain" if method == "reit" else f"{labels[method]}_gain" for method in rivals}


def table_row(attack):
    found = runs[attack]  # a method of your own may have no gradient, or no mean field
    row = {"attack": names[attack], "images": size(attack)}
    row |= {labels[method]: verdicts.accuracy(*found[method]) for method in found}
    persistent = [result.persistent_accuracy for result in found["reit"]]
    row["ReiT_persistent"] = 100 * float(np.mean(persistent))
    if attack not in ("clean", "eot_pgd20"):  # Table S1 has these gains, from more images
        row |= {gain_of[m]: contests[m].gain(attack) for m in rivals if m in found}
    return row


report.table(
    "audit",
    [{"protocol": group} | table_row(a) for group in groups for a in groups[group] if a in runs],
    f"Measured accuracy in percent at {wording.radius(settings.eps)}, over "
    f"{wording.counted(len(audited_seeds), 'training seed')}, and ReiT's gain in points. EoT-APGD "
    f"has {settings.audit_steps} steps of {settings.audit_draws} draws, and each black-box "
    f"part has {settings.queries:,} queries. Persistent is the share that is right on all "
    f"{settings.draws} draws. The gain under stock Square may be that attack's failure. Compare "
    "rows only where they have as many images. Table S1 has the gains of the first two rows.",
    dict.fromkeys(gain_of.values(), "+.1f"),
)

# %% [markdown] tags=["optional"]
# The parts of an adaptive attack take turns, and each attacks only the images that are left. This
# shows which of them did the work.


# %%
def part_of(turn):
    is_square = turn["attack"] == "mean_field" and not turn["follows_gradient"]
    return "Square on the mean field" if is_square else names.get(turn["attack"], turn["attack"])


rows = [
    {"method": labels[method], "attack": names[attack]}
    | {"part": part_of(turn), "images_attacked": turn["images"]}
    | {"accuracy_left_after_it": 100 * float(np.mean(turn["left"])) / found[method][0].draws}
    for method in rivals
    for attack, found in (queried | with_weights).items()
    if method in found
    for turn in found[method][0].turns  # older records have none
]
if rows:
    caption = (
        "The turns of each adaptive attack on the first training seed. The accuracy, in percent of "
        "all the images, is what is left after that part and all before it."
    )
    sizes = f"{size('query_adaptive'):,} (black-box), {size('adaptive'):,} (white-box)"
    report.table("audit_turns", rows, caption, images=sizes)

# %% [markdown]
# ## Can the audit be trusted?
#
# A broken evaluation has known signs: accuracy that survives an unbounded attack, results that
# still move with more effort, or a black-box attack that beats the white-box ones. A check fails
# when its whole interval is more than a point on the wrong side.

# %%


def tidy(detail):
    """A check's text as it was stored, with its numbers as the tables write them."""
    return re.sub(r"-\d+\.\d", lambda negative: number(float(negative[0])), detail)


few = min(map(size, [*stock, "query_adaptive", "adaptive"]))
rows = []
for method, label in labels.items():
    for place, seed in enumerate(audited_seeds):
        found = {attack: each[place].head(few) for attack, each in results_of(method).items()}
        checks = list(found["adaptive"].checks)
        for attack in ("square", "averaged_square", "wide_probes"):
            checks += query_check(attack, found) if attack in found else []
        rows += [
            {"model": label, "seed": seed, "check": check["check"]}
            | {"measured": tidy(check["detail"])}
            | {"outcome": "passed" if check["passed"] else "FAILED"}
            for check in {check["check"]: check for check in checks}.values()
        ]
failed = [row for row in rows if row["outcome"] == "FAILED"]
report.table(
    "audit_checks",
    [row for row in rows if row["seed"] == audited_seeds[0] or row in failed],
    f"Sanity checks of the audit: {len(rows) - len(failed)} of {len(rows)} passed. These are the "
    "first seed's, and any that failed. Those that vary EoT-APGD compare half of its effort with "
    "all of it. A lead is the accuracy under the gradient attacks minus that under a black-box "
    "attack, so it should be negative.",
    images=wording.span([min(size("adaptive"), SANITY_IMAGES), few]),
)
for method, label in labels.items():
    worst_cases = runs["query_adaptive"][method] + runs["adaptive"][method]
    for message in dict.fromkeys(text for result in worst_cases for text in result.warnings):
        report.note(f"{label}: {message}")
if not full:
    report.note(
        "This run has full_audit off, so it leaves out transfer, the curves and the controls. Set "
        'profile = "cpu" to see them for the small model.'
    )

# %% [markdown] tags=["optional"]
# ## Accuracy against queries
#
# A dashed line far above the solid one of its colour means that stock Square is misled. The real
# gain is the gap between the solid lines.

# %%
budgets = sorted({min(budget, settings.queries) for budget in (100, 1000, settings.queries)})


def by_budget(method):
    """For each budget of queries, each attack's result on the first training seed."""
    model, found = models[method][0], {}
    count = min(settings.audit_images, settings.query_audit_images)
    for budget in budgets[:-1]:
        found[budget] = {"square": study.attack(model, "square", count, n_queries=budget)}
        found[budget] |= study.audit(model, count, "query_adaptive", n_queries=budget)
    attacks = [attack for attack in ("square", *queried) if method in runs[attack]]
    return found | {budgets[-1]: {attack: runs[attack][method][0].head(few) for attack in attacks}}


if full:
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
        {"attack": f"{label}, {'stock Square' if attack == 'square' else names[attack]}"}
        | {f"{budget}_queries": verdicts.accuracy(found[budget][attack]) for budget in budgets}
        for label, found in curves.items()
        for attack in found[budgets[-1]]
        if all(attack in found[budget] for budget in budgets)
    ]
    report.table("audit_queries", rows, caption, images=f"{few:,}")

# %% [markdown] tags=["optional"]
# ## More draws, more room, more tries
#
# If the tokens made gradients noisy, averaging more draws would help the attacker. If they helped
# only against small or large changes, the curves over ε would part. And noise has a price that mean
# accuracy hides: an attacker who sends one image again and again collects every unlucky draw.

# %%
if full:
    repeats, tries = [1, 2, 4, 8], range(1, settings.draws + 1)
    radii = [share * settings.eps for share in (0, 0.5, 1, 1.5, 2) if share * settings.eps < 1]
    levels = [255 * radius for radius in radii]

    figure, (by_draws, by_radius, by_tries) = plots.panels(3)
    for series, (method, label) in enumerate(labels.items()):
        model, worst = models[method][0], runs["adaptive"][method][0].head(few)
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
        "Accuracy under EoT PGD-10 as it gets more draws (left) and more room (middle), and as the "
        "adaptive white-box attack's image is sent again (right). Bands are 95% intervals.",
        images=f"{few:,}",
    )

# %% [markdown] tags=["optional"]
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


if full:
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

# %% [markdown] tags=["optional"]
# ## Controls: is it the tokens, or just noise?
#
# The cheapest random defence adds Gaussian noise to the pixels of a vanilla model. For a fair
# contest it must cost as much on clean images, so we set its size on validation images until two
# draws disagree as often as the method's do.
#
# Other controls take one thing away from ReiT. Its *mean field* has its weights and no noise. The
# control "r₁ only" has no search. The search also makes the term $R$ larger, so one more control
# scales $r_1$'s term to the same size.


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
if settings.query_sweep_images:
    columns["query_adaptive"] = "adaptive black-box"
leads = {a: f"{columns[a].removeprefix('stock ')}_minus_ReiT's" for a in list(columns)[2:]}
noise_for = {m: "vanilla with pixel noise" + f" for {labels[m]}" * (m != "reit") for m in rivals}
budget = min(1000, settings.queries)


def attacked(model, attack):
    count = settings.query_sweep_images if attack == "query_adaptive" else settings.sweep_images
    return study.attack(model, attack, count, **{"n_queries": budget} if attack == "square" else {})


if full:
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
over_noise, rows = {}, []
if full:
    for method, attack in product(rivals, leads):
        label, ours, noisy = labels[method], tried[labels[method]], tried[noise_for[method]]
        contest = Contest(label, ours, tried["vanilla"])
        over_noise[method] = contest.over_control(noisy)
        clean = ours["clean"] + noisy["clean"]
        verdict = verdicts.judge(ours[attack], noisy[attack], clean=clean, classes=study.classes)
        word, shown, evidence = verdict.word, str(verdict), verdict.evidence
        if contest.is_hollow_lead(attack, noisy):
            word, shown = NO_VERDICT, f"{NO_VERDICT} (the noise does no better than no defence)"
            evidence += " The noise does no better than no defence, so beating it shows nothing."
        claim = f"{label} gains over pixel noise of the same clean cost, under {NAMES[attack]}"
        report.verdict(claim, word, evidence)
        row = {"method": label, "attack": columns[attack], "images": len(ours[attack][0].correct)}
        rows.append(row | {"lead": verdict.gain, "verdict": shown})
    caption = (
        "Each method's accuracy minus that of vanilla with pixel noise, in points. The 95% "
        f"interval is over {verdict.over}."
    )
    report.table("audit_pixel_noise", rows, caption, {"lead": "+.1f"})

# %% [markdown]
# ## Conclusion
#
# An accuracy under attack is an upper bound: it says what one attack failed to do. So a gain that
# vanishes here is gone, and a gain that remains could still fall to a stronger attack. Ours treat
# each image by itself, and an attack that pooled what it learns across images might do better.
#
# ### References
#
# - Andriushchenko, Croce, Flammarion and Hein. Square Attack. ECCV 2020.
# - Athalye, Carlini and Wagner. Obfuscated Gradients Give a False Sense of Security. ICML 2018.
# - Croce and Hein. Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
#   Parameter-free Attacks. ICML 2020.
# - Qin, Fan, Zha and Wu. Random Noise Defense Against Query-Based Black-Box Attacks. NeurIPS 2021.
# - Tramèr, Carlini, Brendel and Madry. On Adaptive Attacks to Adversarial Example Defenses. NeurIPS
#   2020.

# %%
answer = []
for method, contest in contests.items():
    answer += [contest.headline(), contest.gains_in_brief()]
    if {method, "vanilla"} <= handed_back.keys():
        answer.append(
            f"Under stock Square, {handed_back[method]:.0%} of the images scored for "
            f"{contest.name} are the clean ones, against {handed_back['vanilla']:.0%} for vanilla."
        )
    if method in over_noise:
        answer.append(over_noise[method])
if len(audited_seeds) == 1:
    answer.append("There is one training seed, so these results are about these trained models.")
if not all(has_learned(each[0].accuracy, study.classes) for each in runs["clean"].values()):
    answer.insert(0, "A model here has barely learned, so what follows says little about a method.")
report.answer(" ".join(answer))
study.finish()
