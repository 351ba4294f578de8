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
# # The audit: does the gain survive an attacker who allows for the noise?
#
# ReiT's largest reported gain is under Square, an attack that sees only a model's outputs. Square
# was written for models that give one answer for one image, and ReiT gives another each time. So
# the gain may be robustness, or it may be Square's confusion.
#
# This notebook watches Square fail, and then gives the same models to attackers who know about the
# noise. That is the standard test of a random defence (Athalye et al., 2018; Tramèr et al., 2020).

# %% tags=["parameters"]
# As it stands, this redraws our records in seconds. Under "cpu", changing any setting
# downloads CIFAR-10 and starts a long run. "quick" runs on bundled digits in a minute or two.
profile = "cpu"  # quick, cpu, pretrained or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # compute even where the shipped records match
fresh = False  # ignore stored results too
# ... keeps the profile's value. Any other setting may be added here.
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
from reit_study.settings.parameters import open_study

study = open_study("audit", globals())
settings, report = study.settings, study.report

# %%
study.introduce(
    paper="Under Square with 5,000 queries, a pretrained DeiT-T on CIFAR-10 is 72.71% accurate "
    "without the tokens and 79.69% with them: a gain of +6.98 points."
)

# %%
import numpy as np
import torch

from reit_audit.attacks.catalog import ATTACKS
from reit_audit.results import paired_difference
from reit_audit.sanity import SANITY_IMAGES, query_check
from reit_audit.target import margin
from reit_core import token_mode
from reit_core.method.sampler import entangled_layers
from reit_core.method.tokens import entangled_term
from reit_study.experiments.example import example
from reit_study.experiments.study import METHODS
from reit_study.experiments.trace import closest_calls, luckiest, square_trace
from reit_study.report import pictures, plots, verdicts, wording
from reit_study.report.gains import gains_by_seed
from reit_study.resources import reported

# %% [markdown]
# ## The gain to be explained
#
# We take Table S1's models, **vanilla** (adversarial training without tokens) and ReiT, and its
# results. An attack that runs as published is called *stock*.

# %%
seeds = settings.seeds[: settings.audit_seeds]
models = {method: [study.train(method, seed) for seed in seeds] for method in METHODS}
vanilla, reit = models["vanilla"][0], models["reit"][0]  # what needs one seed takes the first


def on_every_model(attack, images, **options):
    """For the attack and for each of its parts: by method, a result for each training seed."""
    found = {}
    for method in METHODS:
        for model in models[method]:
            for part, result in study.audit(model, images, attack, **options).items():
                found.setdefault(part, {}).setdefault(method, []).append(result)
    return found


def cut(pair, images):
    return {method: [result.head(images) for result in pair[method]] for method in pair}


def from_table_s1(attack, its_images):
    """On the query audit's images, which are the first of Table S1's where it has enough."""
    images = settings.query_audit_images
    return cut(on_every_model(attack, its_images and max(its_images, images))[attack], images)


stock = {
    "clean": from_table_s1("clean", settings.images),
    "eot_pgd20": from_table_s1("eot_pgd20", settings.images),
    "square": from_table_s1("square", settings.query_images),
}
under_square = verdicts.gain(stock["square"]["reit"], stock["square"]["vanilla"])
report.note(f"Here, ReiT's gain under stock Square is {wording.points(under_square)}.")

# %% [markdown]
# ## Why Square fails on a noisy model
#
# An image's *margin* is the lead of its true class over the best other, so below zero the model is
# wrong. Square (Andriushchenko et al., 2020) repaints one small square at a time, keeps the change
# if the margin fell, and stops at the first answer below zero. Noise breaks both rules:
#
# - One query moves the margin by less than the noise does. A lucky low answer sets a record that
#   real progress cannot beat, so the search **stalls**.
# - One lucky answer below zero **stops** it, with an image that the next draw may well get right.
#
# Here is one image under the same weights, with the noise replaced by its mean and as it is.

# %%
with example(study, {METHODS["reit"]: reit}) as shown, torch.no_grad():
    model, queries = shown.models[METHODS["reit"]], min(settings.queries, 300)
    x, y = closest_calls(model, shown.images, shown.labels)
    with token_mode(model, "mean"):
        quiet = square_trace(model, x, y, shown.eps, queries)
    noisy = square_trace(model, x, y, shown.eps, queries)
    image = luckiest(quiet, noisy)
    handed_in = noisy.result(image).expand(200, -1, -1, -1)
    asked_again = margin(model(handed_in), y[image].expand(200))

report.figure(
    "audit_margins",
    pictures.margins(quiet, noisy, image, asked_again),
    "Stock Square on one image, chosen to show a lucky stop. Without noise (left), the best answer "
    "is the truth. With noise (middle), it runs ahead of the truth. On the right are 200 fresh "
    "margins of the image that Square then hands in.",
    **shown.about,
)

# %% [markdown]
# ## Attackers who see only the outputs
#
# Three attackers get Square's budget of queries, and none stops at a lucky miss.
#
# | attacker | its answer to the noise |
# |---|---|
# | Square without early stop | never trusts a miss, but can still stall |
# | averaged Square | asks each question ten times, and pays for all ten |
# | wide probes | asks with changes that rise above the noise, and solves for the gradient |
#
# What counts is the size of the attacker's change beside the noise (Qin et al., 2021). Averaging n
# answers improves that by √n, and a change that is n times as large by n. `query_adaptive` takes,
# for each image, the worst of the three.

# %%
queried = on_every_model("query_adaptive", settings.query_audit_images)

# %% [markdown]
# The main figure repeats this with smaller budgets. If ReiT were more robust, every line on the
# right would stay above its twin on the left.

# %%
few = min(settings.audit_images, settings.query_audit_images)
budgets = sorted({min(budget, settings.queries) for budget in (100, 1000, settings.queries)})
attackers = ["square", "single_square", "averaged_square", "wide_probes", "query_adaptive"]
names = {name: ATTACKS[name].label for name in ATTACKS} | {"square": "stock Square"}


def accuracy_by_budget(method):
    """For each attacker. On a fixed model, Square without early stop is averaged Square."""
    model, runs = models[method][0], []
    for budget in budgets[:-1]:
        runs.append(study.audit(model, few, "query_adaptive", n_queries=budget))
        runs[-1]["square"] = study.attack(model, "square", few, n_queries=budget)
    full = {name: pair[method][0] for name, pair in (queried | stock).items() if method in pair}
    return {
        name: [verdicts.accuracy(run[name].head(few)) for run in (*runs, full)]
        for name in attackers
        if name in full
    }


by_budget = {method: accuracy_by_budget(method) for method in METHODS}

# %%
figure, axes = plots.panels(2, height=3.6, sharey=True)
for panel, (method, curves) in zip(axes, by_budget.items(), strict=True):
    for name, values in curves.items():
        style = {"color": "black", "linestyle": ":"} if name == "query_adaptive" else {}
        plots.curve(panel, budgets, values, names[name], attackers.index(name), band=False, **style)
    clean = 100 * stock["clean"][method][0].head(few).accuracy
    panel.axhline(clean, color="0.3", linewidth=0.8, linestyle="--", label="no attack")
    panel.set(title=METHODS[method], xscale="log", xlabel="queries for each image")
    panel.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
    panel.minorticks_off()
axes[0].set(ylabel="accuracy (%)")
plots.legend(figure, columns=3)
caption = (
    f"Accuracy at {wording.radius(settings.eps)} against attackers who see only the outputs, by "
    "their budget of queries. Each budget is a run of its own, on the first training seed."
)
count = len(stock["clean"]["reit"][0].head(few).correct)
report.figure("audit_queries", figure, caption, images=f"{count:,}")
report.table(
    "audit_queries",
    [
        {"attack": f"{METHODS[method]}, {names[name]}"}
        | {f"{budget}_queries": value for budget, value in zip(budgets, values, strict=True)}
        for method, curves in by_budget.items()
        for name, values in curves.items()
    ],
    caption,
    images=f"{count:,}",
)

# %% [markdown]
# The wide probes change an image by more than ε while they explore, although the image that they
# hand in is within ε. A service might notice such queries. So the attackers run once more, with
# every query inside the ε ball. A free attacker could do the same, so the lower of the two
# accuracies bounds the model.

# %%
in_ball = on_every_model("query_adaptive", settings.audit_images, in_ball=True)

# %% [markdown]
# ## An attacker with a model of their own
#
# They train a vanilla model from other starting weights and in another order of batches, and attack
# that in four ways. They query the victim only to choose among those four images, all within ε.

# %%
surrogate = study.train("vanilla", seed=max(settings.seeds) + 1)
budget = {"steps": settings.audit_steps, "draws": settings.audit_draws}
transferred = on_every_model("transfer", settings.audit_images, surrogates=[surrogate], **budget)

# %% [markdown]
# ## An attacker who has the weights
#
# They know how the tokens are drawn, but not the draw that will score their image. `adaptive` takes
# the worst of averaged Square and two attacks built on APGD (Croce and Hein, 2020), a PGD that sets
# its own step:
#
# | attack | its answer to the noise |
# |---|---|
# | EoT-APGD | follows the mean loss over many draws |
# | mean-field transfer | attacks a fixed model, with the mean of $k v^T$ in each token's place |

# %%
audited = on_every_model("adaptive", settings.audit_images)

# %% [markdown]
# ## Side by side

# %%
groups = {
    "stock": {ATTACKS[name].label: pair for name, pair in stock.items()},
    "queries": {names[n]: queried[n] for n in ("averaged_square", "wide_probes", "query_adaptive")}
    | {"the same, all inside the ε ball": in_ball["query_adaptive"]},
    "transfer": {"from an independent model": transferred["transfer"]},
    "weights": {names[n]: audited[n] for n in ("eot_apgd", "mean_field", "adaptive")},
}
rows = [
    {
        "protocol": group,
        "attack": name,
        "images": len(pair["reit"][0].correct),
        "vanilla": verdicts.accuracy(*pair["vanilla"]),
        "ReiT": verdicts.accuracy(*pair["reit"]),
        "gain": verdicts.gain(pair["reit"], pair["vanilla"]),
        "ReiT_persistent": 100 * float(np.mean([r.persistent_accuracy for r in pair["reit"]])),
    }
    for group, attacks in groups.items()
    for name, pair in attacks.items()
]
over_seeds = wording.counted(len(seeds), "training seed")
report.table(
    "audit",
    rows,
    f"Measured accuracy in percent at {wording.radius(settings.eps)}, over {over_seeds}, and "
    f"ReiT's gain in points. EoT-APGD has {settings.audit_steps} steps of {settings.audit_draws} "
    f"draws, and each query attacker {settings.queries:,} queries. Persistent is the share right "
    f"on all {settings.draws} draws. Compare rows only where they have as many images.",
    {"gain": "+.1f"},
)

# %%
figure, (left, right) = plots.panels(2, height=4.4, sharey=True)
attacks = [row["attack"] for row in rows]
plots.dots(left, attacks, {label: [row[label] for row in rows] for label in METHODS.values()})
plots.dots(right, attacks, {"ReiT minus vanilla": [row["gain"] for row in rows]}, first=2)
plots.group_rows([left, right], [row["protocol"] for row in rows])
left.set(xlabel="accuracy (%)")
right.set(xlabel="gain (points)")
right.axvline(0, color="0.3", linewidth=0.8)
plots.legend(figure)
sizes = sorted({row["images"] for row in rows}, reverse=True)
report.figure(
    "audit",
    figure,
    "Vanilla and ReiT under the paper's stock attacks, and against attackers who allow for the "
    "noise and have queries, a model to transfer from, or the weights. Bars are 95% intervals.",
    images=" or ".join(f"{size:,}" for size in sizes),
    seeds=str(len(seeds)),
)

# %% [markdown]
# ## What is left of the gain?
#
# The verdicts follow Table S1's rule, with the paper's +6.98 as the claimed gain. "Supported" means
# that *these* attacks did not remove the gain within their budget. A better one may.

# %%
square = reported("table_s1")["accuracy"]["square"]
strongest = {
    "weights": audited["adaptive"],
    "queries": queried["query_adaptive"],
    "queries inside the ε ball": in_ball["query_adaptive"],
    "a model of their own": transferred["transfer"],
}
judged = {
    means: verdicts.judge(
        pair["reit"],
        pair["vanilla"],
        clean=stock["clean"]["reit"] + stock["clean"]["vanilla"],
        classes=study.classes,
        reported=square["reit"] - square["vanilla"] if study.has_reported else None,
        same_model=False,  # the paper reports no gain under these attacks
    )
    for means, pair in strongest.items()
}
report.table(
    "audit_verdicts",
    [
        {
            "attacker_has": means,
            "strongest_attack": names[pair["reit"][0].attack],
            "images": len(pair["reit"][0].correct),
            "gain": judged[means].gain,
            "by_seed": gains_by_seed(pair["reit"], pair["vanilla"]),
            "verdict": str(judged[means]),
        }
        for means, pair in strongest.items()
    ],
    f"What each attacker leaves of ReiT's gain, which is {wording.points(under_square)} under "
    f"stock Square. Intervals are over {judged['weights'].over}.",
    {"gain": "+.1f"},
    seeds=str(len(seeds)),
)
for means, verdict in judged.items():
    claim = f"A gain survives our attacker who has {means}"
    report.verdict(claim, verdict.word, verdict.evidence)

# %% [markdown]
# ## Can the audit be trusted?
#
# A broken evaluation has known signs: accuracy that survives an unbounded attack, results that
# still move with more effort, or queries that beat gradients. A check fails when its whole interval
# is more than a point on the wrong side.

# %%
rows = []
for method in METHODS:
    for number, seed in enumerate(seeds):
        runs = {n: p[method][number] for n, p in (stock | queried | audited).items() if method in p}
        checks = list(runs["adaptive"].checks)
        runs = {name: result.head(few) for name, result in runs.items()}
        for attack in ("square", "averaged_square", "wide_probes"):
            checks += query_check(attack, runs)
        rows += [
            {"model": METHODS[method], "seed": seed, "check": check["check"]}
            | {"measured": check["detail"], "outcome": "passed" if check["passed"] else "FAILED"}
            for check in {check["check"]: check for check in checks}.values()
        ]
failed = [row for row in rows if row["outcome"] == "FAILED"]
report.table(
    "audit_checks",
    [row for row in rows if row["seed"] == seeds[0] or row in failed],
    f"Sanity checks of the audit: {len(rows) - len(failed)} of {len(rows)} passed. These are the "
    "first seed's, and any that failed. Those that vary EoT-APGD compare half of its effort with "
    "all of it.",
    images=f"{min(count, SANITY_IMAGES)}, and {count:,} for the query attacks",
)
for message in dict.fromkeys(m for run in audited["adaptive"]["reit"] for m in run.warnings):
    report.note(message)

# %% [markdown]
# ## More draws, more room, more tries
#
# If the tokens made gradients noisy, averaging more draws would help the attacker. If they helped
# only against small or large changes, the curves over ε would part. And noise has a price that mean
# accuracy hides: an attacker who sends one image again and again collects every unlucky draw.

# %%
draws, tries = [1, 2, 4, 8], range(1, settings.draws + 1)
radii = [share * settings.eps for share in (0, 0.5, 1, 1.5, 2) if share * settings.eps < 1]
levels = [255 * radius for radius in radii]

figure, (by_draws, by_radius, by_tries) = plots.panels(3)
for series, (method, label) in enumerate(METHODS.items()):
    model, worst = models[method][0], audited["adaptive"][method][0].head(few)
    runs = [study.attack(model, "eot_pgd", count, eot_iter=number) for number in draws]
    plots.curve(by_draws, draws, [verdicts.accuracy(run) for run in runs], label, series)
    runs = [study.attack(model, "eot_pgd", count, eps=radius) for radius in radii]
    plots.curve(by_radius, levels, [verdicts.accuracy(run) for run in runs], label, series)
    survivors = [verdicts.percent(worst.after_resubmissions(number)) for number in tries]
    plots.curve(by_tries, tries, survivors, label, series, markevery=3)
by_draws.set(xlabel="draws for each gradient", xticks=draws, ylabel="accuracy (%)")
by_radius.set(xlabel="ε (1/255)", xticks=levels)
by_tries.set(xlabel="submissions of one image")
by_tries.locator_params("x", integer=True)
plots.legend(figure)
report.figure(
    "audit_curves",
    figure,
    "Accuracy under EoT PGD-10 as it gets more draws (left) and more room (middle), and as the "
    "adaptive attack's image is sent again (right). Bands are 95% intervals over images.",
    images=f"{count:,}",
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


arms = {"ReiT (r₁ or r₂)": reit, "r₁ only": reit.at_inference(mode="single")}
cosines = {label: np.sort(study.measure(gradient_cosines, arms[label]))[::-1] for label in arms}

# %%
figure, panel = plots.panels(height=2.8)
for series, (label, values) in enumerate(cosines.items(), 1):
    style = {"color": plots.COLOURS[series], "linestyle": "-" if series == 1 else "--"}
    label = f"{label}: median cosine {np.median(values):.4f}"
    panel.plot(1 - values, np.linspace(0, 100, len(values)), label=label, **style)
panel.set(xscale="log", xlabel="1 − cosine between the input gradients of two draws")
panel.set(ylabel="images at or below (%)")
plots.legend(figure)
report.figure(
    "audit_gradients",
    figure,
    "How far the model's input gradient turns between two draws of the tokens, over images. 0 "
    "would be equal gradients, and 1 unrelated ones.",
    images=f"{len(values)} from the validation split",
)

# %% [markdown]
# ## Controls: is it the tokens, or just noise?
#
# The cheapest random defence adds Gaussian noise to the pixels of a vanilla model. For a fair
# contest it must cost as much on clean images, so we set its size on validation images until it
# changes as many predictions as ReiT's tokens do.


# %%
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


match = study.measure(matching_noise, vanilla, reit)

# %% [markdown]
# Other controls take one thing away from ReiT. Its *mean field* has its weights and no noise.
# "$r_1$ only" has no search. The search also makes the term $R$ larger, so one more control scales
# $r_1$'s term to the same size.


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


factors = study.measure(size_of_the_pair, reit) if settings.std else None

# %%
controls = {
    "vanilla": vanilla,
    "ReiT": reit,
    "ReiT's mean field": reit.at_inference(mode="mean"),
    "r₁ only": reit.at_inference(mode="single"),
    "r₁ only, at the pair's size": reit.at_inference(mode="single", gains=factors),
    "the token itself, as released": reit.at_inference(inference="token"),
    "vanilla with pixel noise": vanilla.at_inference(input_noise=match["noise"]),
}
size, budget = settings.sweep_images, min(1000, settings.queries)
runs = {}
for label, model in controls.items():
    runs[label] = {
        "clean": study.attack(model, "clean", size),
        "EoT PGD-10": study.attack(model, "eot_pgd", size),
        "stock Square": study.attack(model, "square", size, n_queries=budget),
    }
    if settings.query_sweep_images:
        worst = study.attack(model, "query_adaptive", settings.query_sweep_images)
        runs[label]["query-only"] = worst

# %%
contests = [attack for attack in ("stock Square", "query-only") if attack in runs["ReiT"]]
rows = []
for label, results in runs.items():
    row = {"control": label} | {name: verdicts.accuracy(run) for name, run in results.items()}
    for attack in contests if label != "ReiT" else ():
        lead = verdicts.percent(paired_difference(results[attack], runs["ReiT"][attack]))
        row[f"{attack.removeprefix('stock ')}_minus_ReiT's"] = lead
    rows.append(row)

sizes = f"{len(runs['ReiT']['clean'].correct):,}"
if "query-only" in contests:
    sizes += f", and {len(worst.correct):,} for the query-only worst case"
else:
    report.note("The controls have not met the query-only attackers: query_sweep_images is none.")
scaled = f" The pair's R is {min(factors):.1f} to {max(factors):.1f} times r₁'s." if factors else ""
report.table(
    "audit_controls",
    rows,
    f"Measured accuracy in percent of ReiT and of simpler models, on the first training seed. "
    f"Stock Square has {budget:,} queries here.{scaled} Pixel noise of "
    f"{255 * match['noise']:.1f}/255 makes two draws disagree on {match['vanilla']:.1%} of the "
    f"images, and ReiT's tokens on {match['reit']:.1%}.",
    {"Square_minus_ReiT's": "+.1f", "query-only_minus_ReiT's": "+.1f"},
    images=sizes,
)

# %%
tokens, pixels = runs["ReiT"], runs["vanilla with pixel noise"]
clean = [tokens["clean"], pixels["clean"]]
over_pixel_noise = {
    attack: verdicts.judge([tokens[attack]], [pixels[attack]], clean=clean, classes=study.classes)
    for attack in contests
}
report.table(
    "audit_pixel_noise",
    [
        {"attack": attack, "images": len(tokens[attack].correct)}
        | {"lead": verdict.gain, "verdict": str(verdict)}
        for attack, verdict in over_pixel_noise.items()
    ],
    "ReiT's accuracy minus that of vanilla with pixel noise, in points. They are two trainings, so "
    f"the interval is over {over_pixel_noise['stock Square'].over}.",
    {"lead": "+.1f"},
)
for attack, verdict in over_pixel_noise.items():
    claim = f"ReiT beats pixel noise of the same clean cost, under the {attack} attack"
    report.verdict(claim, verdict.word, verdict.evidence)

# %% [markdown]
# ## Conclusion
#
# An accuracy under attack is an upper bound: it says what one attacker failed to do. So a gain that
# vanishes here is gone, and one that remains is only as good as our attackers. They treat each
# image by itself, and one who pooled what they learn across images might do better.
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
left = {means: wording.points(verdict.gain) for means, verdict in judged.items()}
attack, verdict = list(over_pixel_noise.items())[-1]
report.answer(
    f"ReiT's gain under stock Square is {wording.points(under_square)}. Attackers with as many "
    f"queries who allow for the noise leave {left['queries']}, or "
    f"{left['queries inside the ε ball']} if every query must stay within ε. Transfer from "
    f"another model leaves {left['a model of their own']}, and an attacker with the weights "
    f"{left['weights']}. Over plain pixel noise, ReiT's lead under the {attack} attack is "
    f"{wording.points(verdict.gain)}."
)
study.finish()
