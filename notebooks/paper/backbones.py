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
# # Backbones and trainers
#
# The authors' released evaluation crosses six backbones with four trainers, and attacks each with
# FGSM, MI-FGSM, PGD-10, DeepFool, CW-L2 and torchattacks' AutoAttack. This notebook does the same
# for vanilla and ReiT. We hold none of the paper's numbers for this grid, so all are measured.
#
# These are stock attacks. DeepFool, CW and AutoAttack stop at a random model's first lucky miss, so
# a gain in their columns is not evidence of robustness: see `audit`. torchattacks' AutoAttack gives
# APGD 10 steps where the original gives 100, and the release gives its Square stage 100 queries.

# %% tags=["parameters"]
profile = "cpu"  # quick, cpu, pretrained or paper
data = None  # a folder that replaces the profile's data set
out = None  # where to write; a run that computes defaults to runs/PROFILE
recompute = False  # compute even where the shipped records match
fresh = False  # ignore stored results too
# ... keeps the profile's value. Any other setting may be added here.
seeds = ...
eps = ...
backbones = ...
trainers = ...
backbone_attacks = ...
backbone_steps = ...

# %%
from reit_study.settings.parameters import open_study

study = open_study("backbones", globals())
settings, report = study.settings, study.report

# %%
from collections import Counter
from itertools import product

from reit_core.evaluation.catalog import ATTACKS
from reit_core.evaluation.verdicts import CONTRADICTED, INCONCLUSIVE, NO_VERDICT, SUPPORTED
from reit_study.experiments.study import METHODS
from reit_study.report import plots, verdicts

study.require_backbones(*settings.backbones)

shortened = {"max_steps": settings.backbone_steps} if settings.backbone_steps else {}
if shortened:
    report.note(
        f"Each model here gets a short schedule of at most {settings.backbone_steps} steps, and is "
        "far from converged. The grid shows the machinery and the pattern, not the paper's sizes."
    )
dropped = {"deepfool", "cw", "autoattack"} - set(settings.backbone_attacks)
if dropped:
    report.note(f"Left out for time: {', '.join(sorted(ATTACKS[a].label for a in dropped))}.")

# %%
cells = list(product(settings.backbones, settings.trainers))
counts = {
    attack: settings.slow_attack_images if ATTACKS[attack].misleads else settings.sweep_images
    for attack in ("clean", *settings.backbone_attacks)
}
results = {}
for (architecture, objective), method in product(cells, METHODS):
    model = study.train(method, backbone=architecture, trainer=objective, **shortened)
    for message in model.record["result"]["warnings"]:
        report.note(f"{model.label}: {message}")
    results[architecture, objective, method] = {
        attack: study.attack(model, attack, count) for attack, count in counts.items()
    }

any_cell = results[*cells[0], "reit"]
sizes = sorted({len(result.correct) for result in any_cell.values()}, reverse=True)
origin = "pretrained" if settings.weights else "from scratch"
about = {
    "model": f"{', '.join(settings.backbones)}, {origin}",
    "images": " or ".join(f"{size:,}" for size in sizes),
}
report.table(
    "backbones",
    [
        {"backbone": architecture, "trainer": objective, "method": METHODS[method]}
        | {ATTACKS[attack].label: verdicts.accuracy(result) for attack, result in cell.items()}
        for (architecture, objective, method), cell in results.items()
    ],
    f"Measured accuracy in percent at ε = {255 * settings.eps:.3g}/255, for one training seed. "
    "If there are two numbers of images, DeepFool, CW and AutoAttack have the smaller, and so can "
    "exceed the clean column by chance.",
    **about,
)

# %% [markdown]
# DeepFool and CW have no $L_\infty$ bound, so their accuracy means little without the distance that
# they travelled. The release gives CW a weight of $10^{-4}$, at which it may hardly move an image.

# %%
unbounded = [attack for attack in counts if not ATTACKS[attack].bounded]
if unbounded:
    report.table(
        "backbones_distances",
        [
            {"backbone": architecture, "trainer": objective, "method": METHODS[method]}
            | {ATTACKS[attack].label: cell[attack].distance for attack in unbounded}
            for (architecture, objective, method), cell in results.items()
        ],
        "Mean L2 distance over all images, including those that the attack left alone.",
        {ATTACKS[attack].label: ".3f" for attack in unbounded},
        **about,
    )

# %% [markdown]
# ## ReiT's gain in each cell

# %%
report.note(verdicts.RULE)


def judge(cell, attack):
    ours, vanilla = results[*cell, "reit"], results[*cell, "vanilla"]
    clean = [ours["clean"], vanilla["clean"]]
    return verdicts.judge([ours[attack]], [vanilla[attack]], clean=clean, classes=study.classes)


judged = {attack: [judge(cell, attack) for cell in cells] for attack in counts}
gains = {attack: [verdict.gain for verdict in judged[attack]] for attack in counts}

figure, axes = plots.panels(len(gains), height=1.3 + 0.25 * len(cells), sharey=True, squeeze=False)
for panel, (attack, values) in zip(axes[0], gains.items(), strict=True):
    plots.dots(panel, [", ".join(cell) for cell in cells], {attack: values})
    panel.axvline(0, color="0.3", linewidth=0.8)
    panel.set_title(ATTACKS[attack].label.split()[0], fontsize=8)
    panel.set(xlabel="gain (points)" if attack == list(gains)[len(gains) // 2] else None)
report.figure("backbones", figure, "ReiT minus vanilla, with 95% intervals.", **about)

for attack in settings.backbone_attacks:
    words = Counter(verdict.word for verdict in judged[attack])
    evidence = (
        f"It is ahead in {words[SUPPORTED]} of {len(cells)}, and behind in {words[CONTRADICTED]}."
    )
    if words[NO_VERDICT]:
        evidence += f" In {words[NO_VERDICT]}, a model has barely learned and nothing is judged."
    # One cell against it refutes a claim about every cell, and one that is open leaves it open.
    overall = next(w for w in (CONTRADICTED, NO_VERDICT, INCONCLUSIVE, SUPPORTED) if words[w])
    report.verdict(
        f"ReiT gains in every cell under stock {ATTACKS[attack].label}",
        overall,
        " ".join([evidence, *any_cell[attack].warnings]),
    )

# %%
study.finish()
