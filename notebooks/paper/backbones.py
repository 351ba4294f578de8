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
# # Backbones and trainers: does the whole grid run?
#
# The authors' released evaluation crosses six backbones with four kinds of training, and attacks
# each model in six ways. This notebook runs such a grid for ReiT and for **vanilla**, the same
# training without tokens.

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
seeds = ...
eps = ...
backbones = ...
trainers = ...
backbone_attacks = ...
backbone_steps = ...

# %%
from reit_study import open_study, wording

study = open_study("backbones", globals())
settings, report = study.settings, study.report

# %%
steps = settings.backbone_steps
report.opening(
    paper="The authors' code covers ViT, DeiT and Swin, each tiny and small and pretrained. The "
    "supplement has no numbers for this grid.",
    here=f"Backbones: {wording.listed(map(wording.backbone, settings.backbones))}. Each is trained "
    f"on {study.data_name} {f'for at most {steps} steps' if steps else 'in full'}.",
)

# %%
from collections import Counter
from itertools import product

from reit_audit import ATTACKS
from reit_audit.verdicts import INCONCLUSIVE, LOWERS, NO_VERDICT, SUPPORTED, UNCONFIRMED
from reit_study import METHODS, plots, verdicts

# %% [markdown]
# ## Training
#
# | trainer | learns from |
# |---|---|
# | `natural` | clean images |
# | `fgsm` | images attacked by one gradient step |
# | `pgd` | images attacked by ten gradient steps |
# | `trades` | clean images, with a penalty where an attack changes the answer |

# %%
study.require_backbones(*settings.backbones)
shortened = {"max_steps": steps} if steps else {}
cells = list(product(settings.backbones, settings.trainers))
models = {
    (backbone, trainer, method): study.train(
        method, backbone=backbone, trainer=trainer, **shortened
    )
    for (backbone, trainer), method in product(cells, METHODS)
}
for model in models.values():
    for message in model.record["result"]["warnings"]:
        report.note(f"{model.label}: {message}")

# %% [markdown]
# ## The attacks
#
# These are the attacks of the authors' code, with its values. A profile may leave some out.
#
# | attack | what it does |
# |---|---|
# | FGSM, MI-FGSM, PGD | follow the gradient within ε |
# | DeepFool, CW | look for the smallest change that works |
# | AutoAttack (`short_autoattack`) | combines several attacks, with fewer steps than the original |
#
# The last three stop at the first wrong prediction, even if noise caused it. So a gain under them
# is no evidence of robustness.

# %%
counts = {
    attack: settings.slow_attack_images if ATTACKS[attack].misleads else settings.sweep_images
    for attack in ("clean", *settings.backbone_attacks)
}
as_released = {"cw": {"c": 1e-4}}
results = {
    key: {
        attack: study.attack(model, attack, count, **as_released.get(attack, {}))
        for attack, count in counts.items()
    }
    for key, model in models.items()
}
if dropped := {"deepfool", "cw", "short_autoattack"} - set(settings.backbone_attacks):
    report.note(f"Left out for time: {', '.join(sorted(ATTACKS[a].label for a in dropped))}.")

# %%
sizes = [len(result.correct) for result in results[*cells[0], "reit"].values()]
origin = "pretrained" if settings.weights else "from scratch"
about = {
    "model": f"{', '.join(settings.backbones)}, {origin}",
    "images": wording.span(sizes),
}
length = f"after at most {steps} steps of training" if steps else "after a full training"
report.table(
    "backbones",
    [
        {"backbone": backbone, "trainer": trainer, "method": METHODS[method]}
        | {ATTACKS[attack].label: verdicts.accuracy(result) for attack, result in cell.items()}
        for (backbone, trainer, method), cell in results.items()
    ],
    f"Measured accuracy in percent at {wording.radius(settings.eps)}, {length} from one seed."
    + " DeepFool, CW and AutoAttack ran on fewer images." * (len(set(sizes)) > 1),
    **about,
)

# %%
layout = {"sharex": True, "sharey": True, "squeeze": False}
figure, axes = plots.panels(len(counts), height=1.6 + 0.3 * len(cells), **layout)
for panel, attack in zip(axes[0], counts, strict=True):
    series = {
        label: [verdicts.accuracy(results[*cell, method][attack]) for cell in cells]
        for method, label in METHODS.items()
    }
    plots.dots(panel, [", ".join(cell) for cell in cells], series)
    panel.set_title(ATTACKS[attack].label.replace(" (", "\n("), fontsize=8)
axes[0, len(counts) // 2].set(xlabel="accuracy (%)")
plots.legend(figure)
caption = f"Each backbone and trainer under each stock attack, {length}, with 95% intervals."
report.figure("backbones", figure, caption, **about)

# %%
if unbounded := [attack for attack in counts if not ATTACKS[attack].bounded]:
    report.table(
        "backbones_distances",
        [
            {"backbone": backbone, "trainer": trainer, "method": METHODS[method]}
            | {ATTACKS[attack].label: cell[attack].distance for attack in unbounded}
            for (backbone, trainer, method), cell in results.items()
        ],
        "How far the unbounded attacks moved the images: the mean L2 distance, including images "
        "that they left alone. Their accuracy means little without it.",
        {ATTACKS[attack].label: ".3f" for attack in unbounded},
        **about,
    )

# %% [markdown]
# ## Conclusion
#
# We judge only models that were trained in full. The claim is that ReiT gains with every backbone
# and trainer, so one significant loss refutes it.


# %%
def verdict_in(cell, attack):
    ours, vanilla = results[*cell, "reit"], results[*cell, "vanilla"]
    clean = [ours["clean"], vanilla["clean"]]
    return verdicts.judge([ours[attack]], [vanilla[attack]], clean=clean, classes=study.classes)


if not shortened:
    report.note(verdicts.RULE)
    for attack in settings.backbone_attacks:
        words = Counter(verdict_in(cell, attack).finding for cell in cells)
        report.verdict(
            f"ReiT gains in every cell under stock {ATTACKS[attack].label}, for these trained "
            "models",
            next(w for w in (LOWERS, NO_VERDICT, INCONCLUSIVE, UNCONFIRMED, SUPPORTED) if words[w]),
            f"Of {len(cells)} cells it is ahead in {words[SUPPORTED] + words[UNCONFIRMED]} and "
            f"behind in {words[LOWERS]}. In {words[NO_VERDICT]}, a model has barely learned.",
        )

# %%
clean = [cell["clean"].accuracy for cell in results.values()]
limit = " So short a training says nothing about ReiT, and there is no verdict." if steps else ""
report.answer(
    f"All {len(models)} models trained, and each had {wording.counted(len(counts) - 1, 'attack')}. "
    f"They are {min(clean):.0%} to {max(clean):.0%} accurate on clean images.{limit}"
)

# %%
study.finish()
