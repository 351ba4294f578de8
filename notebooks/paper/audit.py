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
eps = ...
audit_seeds = ...
audit_images = ...
query_audit_images = ...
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
from itertools import product

import numpy as np
import torch

from reit_audit import ATTACKS, worst_case
from reit_audit.auditing.sentences import NAMES, Contest
from reit_audit.sanity import SANITY_IMAGES, query_check
from reit_audit.target import margin
from reit_audit.verdicts import has_learned
from reit_core import token_mode
from reit_study import METHODS, example, gains_by_seed, pictures, reported, verdicts, wording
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
labels = METHODS | study.methods
rivals = [method for method in labels if method != "vanilla"]
audited_seeds = settings.seeds[: settings.audit_seeds]
models = {method: [study.train(method, seed) for seed in audited_seeds] for method in labels}
queried_images = settings.count("query_audit_images")


def on_every_model(attack, count, **options):
    """For the attack and for each of its parts: by method, a result for each training seed."""
    found = {}
    for method in labels:
        for model in models[method]:
            for part, result in study.audit(model, count, attack, **options).items():
                found.setdefault(part, {}).setdefault(method, []).append(result)
    return found


def from_table_s1(attack, count):
    """Its first images. More of them are attacked if Table S1 has too few."""
    found = on_every_model(attack, count and max(count, queried_images))[attack]
    return {method: [result.head(queried_images) for result in found[method]] for method in labels}


stock = {
    "clean": from_table_s1("clean", settings.count("clean_images")),
    "eot_pgd20": from_table_s1("eot_pgd20", settings.images),
    "square": from_table_s1("square", settings.query_images),
}

# %% [markdown]
# ## The adaptive black-box attack (`query_adaptive`)
#
# Like Square, this attack sees only the outputs. Its parts take turns on the images that are not
# yet broken, and the worst result for each image counts. Each part has as many queries as Square,
# and none stops at the first wrong prediction.
#
# | part | how it allows for the noise |
# |---|---|
# | wide probes | queries with changes that are larger than the noise, and solves for the gradient |
# | averaged Square | repeats each query, and counts every repeat |
# | Square without early stop | never trusts a wrong answer, but can still stall |
#
# What matters is the size of the attacker's change compared with the noise (Qin et al., 2021). So
# the wide probes change an image by more than ε while they explore. The image that they return is
# within ε.

# %%
queried = on_every_model("query_adaptive", queried_images)
others = {}
if settings.audit_in_ball:
    report.note(
        "A defender might notice queries beyond ε. So we also run this attack with every query "
        "within ε."
    )
    count = min(settings.count("in_ball_images"), queried_images)
    others["in_ball"] = on_every_model("query_adaptive", count, in_ball=True)["query_adaptive"]

# %% [markdown]
# ## The adaptive white-box attack (`adaptive`)
#
# This attack has the weights. It knows how the tokens are drawn, but not the draw that will score
# its image. It runs APGD (Croce and Hein, 2020), a gradient attack that sets its own step size, and
# Square.
#
# | part | how it allows for the noise |
# |---|---|
# | mean-field transfer | runs APGD and Square on the model with each $R$ replaced by its mean |
# | EoT-APGD | follows the mean loss over many draws (expectation over transformation) |
# | averaged Square | as above |
#
# Whoever has the weights can also run every other attack. So we report the worst result, image by
# image, of these parts and of each other attack in this notebook that met all the same images.

# %%
with_weights = on_every_model("adaptive", settings.audit_images)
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

# %%
titles = NAMES | {"in_ball": f"{NAMES['query_adaptive']} with every query within ε"}
rows, judged = [], []
for method, attack in product(rivals, ["square", "query_adaptive", *others, "adaptive"]):
    sides, contest = (runs[attack][method], runs[attack]["vanilla"]), contests[method]
    verdict = verdicts.judge(
        *sides,
        clean=runs["clean"][method] + runs["clean"]["vanilla"],
        classes=study.classes,
        reported=claimed if method == "reit" else None,
        same_model=study.is_the_papers,
        under_square=contest.gain("square"),
        adaptive=contest.gain("query_adaptive"),
    )
    judged.append(verdict)
    report.verdict(f"{labels[method]} gains under {titles[attack]}", verdict.word, verdict.evidence)
    row = {"method": labels[method], "attack": titles[attack].removeprefix("the ")}
    row |= {"gain": verdict.gain, "verdict": verdict.word, "images": size(attack)}
    if len(audited_seeds) > 1:
        row["by_seed"] = gains_by_seed(*sides)
    rows.append(row)
report.table(
    "audit_verdicts",
    rows,
    f"The gain under each attack, in points, with a 95% interval over {verdict.over}. A gain is "
    "mostly lost if it is significant, but under half of the gain under stock Square.",
    {"gain": "+.1f"},
    seeds=str(len(audited_seeds)),
)
report.note(verdicts.limits(judged))

# %% [markdown]
# ## How noise can mislead stock Square
#
# An image's *margin* is the lead of its true class over the best other class, so below zero the
# model is wrong. Square (Andriushchenko et al., 2020) repaints one small square at a time, and
# keeps the change if the margin fell. Noise can mislead it in two ways:
#
# - **It stalls.** One query moves the margin by less than the noise does. After one margin that was
#   low by chance, Square rejects the changes that really help.
# - **It stops too early.** At the first wrong answer, Square ends its search and asks the model
#   once more. If that answer was luck, the next one is right. Square then returns the *clean*
#   image, as it does whenever it has failed, and the clean image is what gets scored.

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
            | {"returned_unchanged": handed_back[method]}
            for method, label in labels.items()
        ],
        "Accuracy in percent under stock Square, the gain over vanilla in points, and the share of "
        "scored images that Square returned unchanged. On a random model, this gain may be the "
        "attack's failure.",
        {"gain": "+.1f", "returned_unchanged": ".0%"},
        images=f"{size('square'):,}",
    )

# %%
reit = models["reit"][0]
if study.has_data and reit.path:  # records hold no images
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
order = [*stock, "query_adaptive", "in_ball", "adaptive"]
names = {name: attack.label for name, attack in ATTACKS.items()}
names |= {name: NAMES[name].removeprefix("the ") for name in ("query_adaptive", "adaptive")}
names |= {"in_ball": "the same, every query within ε"}
gain_of = {method: "gain" if method == "reit" else f"{labels[method]}_gain" for method in rivals}


def table_row(attack):
    found = runs[attack]  # a method of your own may have no gradient, or no mean field
    row = {"attack": names[attack]}
    row |= {labels[method]: verdicts.accuracy(*found[method]) for method in found}
    persistent = [result.persistent_accuracy for result in found["reit"]]
    row["ReiT_persistent"] = 100 * float(np.mean(persistent))
    if attack not in ("clean", "eot_pgd20"):  # Table S1 has these gains, from more images
        row |= {gain_of[m]: contests[m].gain(attack) for m in rivals if m in found}
    return row | {"images": size(attack)}


report.table(
    "audit",
    [table_row(attack) for attack in order if attack in runs],
    f"Measured accuracy in percent at {wording.radius(settings.eps)}, over "
    f"{wording.counted(len(audited_seeds), 'training seed')}, and ReiT's gain in points. EoT-APGD "
    f"has {settings.audit_steps} steps of {settings.audit_draws} draws, and each black-box "
    f"part has {settings.queries:,} queries. Persistent is the share that is right on all "
    f"{settings.draws} draws. Compare rows only where they have as many images.",
    dict.fromkeys(gain_of.values(), "+.1f"),
)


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
            | {"measured": check["detail"].replace("-", "−")}
            | {"outcome": "passed" if check["passed"] else "FAILED"}
            for check in {check["check"]: check for check in checks}.values()
        ]
failed = [row for row in rows if row["outcome"] == "FAILED"]
report.table(
    "audit_checks",
    [row for row in rows if row["seed"] == audited_seeds[0] or row in failed],
    f"Sanity checks of the audit: {len(rows) - len(failed)} of {len(rows)} passed. These are the "
    "first seed's, and any that failed. A lead is the accuracy under the gradient attacks minus "
    "that under a black-box attack, so it should not be positive.",
    images=wording.span([min(size("adaptive"), SANITY_IMAGES), few]),
)
for method, label in labels.items():
    worst_cases = runs["query_adaptive"][method] + runs["adaptive"][method]
    for message in dict.fromkeys(text for result in worst_cases for text in result.warnings):
        report.note(f"{label}: {message}")

# %% [markdown]
# ## Conclusion
#
# An accuracy under attack is an upper bound: it says only what these attacks failed to do. Ours
# treat each image by itself, and an attack that learned across images might do better. The
# `controls` notebook compares the tokens with plain noise.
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
    if "in_ball" in runs:
        change = wording.points(contest.gain("in_ball"))
        answer.append(f"If every black-box query must stay within ε, the change is {change}.")
    if {method, "vanilla"} <= handed_back.keys():
        answer.append(
            f"Square returns {handed_back[method]:.0%} of the images unchanged against "
            f"{contest.name}, and {handed_back['vanilla']:.0%} against vanilla."
        )
if len(audited_seeds) == 1:
    answer.append("There is one training seed, so these results are about these trained models.")
if not all(has_learned(each[0].accuracy, study.classes) for each in runs["clean"].values()):
    answer.insert(0, "A model here has barely learned, so what follows says little about a method.")
report.answer(" ".join(answer))

# %%
study.finish()
