"""`audit`: the same attackers on a defence, on its baseline, and on pixel noise of equal cost."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from reit_audit.attacks.catalog import resolve_settings
from reit_audit.attacks.table import ATTACKS
from reit_audit.auditing.queries import query_curve
from reit_audit.auditing.report import BASELINE, DEFENDED, NOISE, AuditReport, radius
from reit_audit.callables import as_module
from reit_audit.checks import check_layout
from reit_audit.combining import worst_case
from reit_audit.defences import PixelNoise, disagreement, error_rate, match_strength
from reit_audit.duration import Pace
from reit_audit.evaluation import PROBE_IMAGES, EvaluationWarning, evaluate
from reit_audit.gradients import has_gradient
from reit_audit.images import Images
from reit_audit.results import Result, paired_difference
from reit_audit.session import FULL_BATCHES
from reit_audit.target import Target, seeded_outputs
from reit_support.devices import ordinary_torch
from reit_support.modes import frozen
from reit_support.progress import duration_text, notice
from reit_support.seeds import seeded
from reit_support.settings import Count, Number, StrictSettings, unknown
from reit_support.stopping import deadline_in

QUERY_ATTACKS = ("square", "query_adaptive")
MATCHING_IMAGES = 256  # at most, to set the pixel noise


class _Effort(StrictSettings):
    queries: Count
    steps: Count
    gradient_draws: Count
    label_only: bool
    time_limit: Number | None

    def stages(self) -> dict[int, dict[str, Any]]:
        """The arguments of `evaluate` for each budget of queries. The last has every attack."""
        stages = {}
        for budget in (max(tenths * self.queries // 10, 1) for tenths in (1, 3, 10)):
            queries = {"n_queries": budget}
            settings = {
                **dict.fromkeys(QUERY_ATTACKS, queries),
                "eot_apgd": {"steps": self.steps, "draws": self.gradient_draws},
                "mean_field": {"steps": self.steps} | queries,
                "transfer": {"steps": self.steps, "draws": self.gradient_draws},
            }
            attacks: tuple[str, ...] = ("clean", *QUERY_ATTACKS, "adaptive")
            if self.label_only and budget == self.queries:
                attacks, settings["label_adaptive"] = (*attacks, "label_adaptive"), queries
            stages[budget] = {
                "attacks": attacks if budget == self.queries else QUERY_ATTACKS,
                "settings": settings,
            }
        return stages


@ordinary_torch()
def audit(
    defended: Any,
    images: Any,
    labels: Any = None,
    *,
    baseline: Any = None,
    eps: float = 8 / 255,
    norm: str = "Linf",
    queries: int = 1000,
    steps: int = 40,
    gradient_draws: int = 5,
    label_only: bool = False,
    validation: Any = None,
    stand_in: Any = None,
    seed: int = 0,
    draws: int = 20,
    batch_size: int = 256,
    keep_images: bool = False,
    compile: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    time_limit: float | None = None,
    progress: bool = True,
    title: str = "Does this defence help?",
    names: Mapping[str, str] | None = None,
) -> AuditReport:
    """Find out whether a defence helps, against which attacker, and at what cost.

    `defended` and `baseline`, the model without the defence, are classifiers of pixels in [0, 1].
    Each meets stock Square and `query_adaptive` with `queries` for an image, and `adaptive`, whose
    APGD takes `steps` steps on `gradient_draws` draws each. So does the baseline under pixel noise
    that costs as much on clean images as the defence. That noise is set on `validation`, a Dataset
    or a pair (images, labels), and otherwise on the clean `images`. `label_only` adds an attacker
    who sees only the predicted class.

    With `out`, the same call resumes from that folder. After `time_limit` seconds it raises
    `OutOfTime`, as soon as the work in hand is saved. `title` heads the page, and `names` says
    what the tables and the figure call the "defended" model, the "baseline", the "stand_in" and
    the "data". The other arguments are `evaluate`'s. `stand_in` is for the defended model alone.
    """
    effort = _Effort.read(
        {
            "queries": queries,
            "steps": steps,
            "gradient_draws": gradient_draws,
            "label_only": label_only,
            "time_limit": time_limit,
        }
    )
    if effort.time_limit is not None and out is None:
        raise ValueError("With time_limit, give a folder as `out`, where the work is kept.")
    deadline = deadline_in(effort.time_limit)
    source, stages = Images(images, labels), effort.stages()
    matching = (source if validation is None else _images(validation)).read(0, MATCHING_IMAGES)
    models = {DEFENDED: as_module(defended, "defended model")}
    if baseline is not None:
        models = {BASELINE: as_module(baseline, "baseline")} | models
    about = _names(names or {}, images, defended=defended, baseline=baseline, stand_in=stand_in)
    options: dict[str, Any] = {
        "seed": seed,
        "draws": draws,
        "batch_size": batch_size,
        "compile": compile,
    }

    surrogates: dict[str, list[nn.Module]] = {}

    def run(name: str, **given: Any) -> dict[str, Result]:
        given["surrogates"] = surrogates.get(name, ())
        given |= {"stand_in": stand_in if name == DEFENDED else None, "sanity": name != NOISE}
        with warnings.catch_warnings(action="ignore", category=EvaluationWarning):  # in the report
            return evaluate(models[name], source, eps=eps, norm=norm, **options, **given)

    # This finds what is wrong with the models or the data, before the long work.
    clean = {name: run(name, attacks="clean", progress=False)["clean"] for name in models}
    sample = source.read(0, batch_size)[0]
    check_layout(sample, [ATTACKS[name] for name in QUERY_ATTACKS])
    backward = {} if stand_in is None else {DEFENDED: as_module(stand_in, "stand-in")}
    paces = {name: Pace(models[name], sample, stand_in=backward.get(name)) for name in models}
    classes = paces[DEFENDED].target.classes
    if baseline is not None and (others := paces[BASELINE].target.classes) != classes:
        raise ValueError(f"The defended model has {classes} classes, and the baseline {others}.")
    if matching[0].shape[1:] != sample.shape[1:]:
        raise ValueError(
            f"Validation images must have the others' shape, {tuple(sample[0].shape)}."
        )
    if baseline is not None:
        paces[NOISE] = Pace(PixelNoise(models[BASELINE], 8 / 255), sample)  # any noise is as quick
        # A defence may turn its gradient round, and whoever has the weights can take it off.
        if _can_transfer(models[BASELINE], models[DEFENDED], sample[:PROBE_IMAGES]):
            surrogates[DEFENDED] = [models[BASELINE]]
    # A defence may act on attacked images alone, so only those can show that there is none.
    seems_idle = baseline is not None and _agree(models, [sample], batch_size)
    options["keep_images"] = keep_images or seems_idle
    if progress:
        expected = [
            taken
            for (name, pace), stage in product(paces.items(), stages.values())
            for taken in pace.of_attacks(
                stage["attacks"],
                resolve_settings(stage["attacks"], stage["settings"]),
                source.count,
                draws,
                surrogates=name in surrogates,
            ).values()
        ]
        _announce(expected, source.count, batch_size, saves=out is not None)

    noise = None
    if baseline is not None:
        noise = _noise_of_equal_cost(models, clean, *matching, batch_size)
        models[NOISE] = PixelNoise(models[BASELINE], noise)
    runs: dict[str, dict[int, dict[str, Result]]] = {name: {} for name in models}
    for number, (budget, name) in enumerate(product(stages, models), 1):
        heading = f"{number} of {len(stages) * len(models)}: {name}, {budget:,} queries"
        folder = None if out is None else Path(out, name.replace(" ", "_"))
        runs[name][budget] = run(
            name, **stages[budget], out=folder, deadline=deadline, progress=progress and heading
        )

    results = {name: _strongest(by_budget) for name, by_budget in runs.items()}
    curve = query_curve(runs)
    method = _method(results[DEFENDED]["adaptive"], effort)
    if noise is not None:
        where = "the clean images of this audit" if validation is None else "other images"
        method.append(
            f"Pixel noise is the baseline with Gaussian noise on its input, of standard deviation "
            f"{255 * noise:.3g}/255. That size was set on {where}, so that two draws disagree as "
            "often as the defence's do, and so that it gives up any clean accuracy that the "
            "defence clearly loses."
        )
    curve = curve[curve["attack"].isin(QUERY_ATTACKS)].reset_index(drop=True)
    worst = results[DEFENDED]["adaptive"]
    about |= {"images": source.count, "eps": worst.eps, "norm": worst.norm}
    about |= {"queries": effort.queries, "steps": effort.steps}
    attacked = (result.adversarial for each in results.values() for result in each.values())
    is_active = not (seems_idle and _agree(models, attacked, batch_size))
    kept = source.read(0, source.count) if keep_images else None
    return AuditReport(results, curve, noise, classes, title, method, about, is_active, kept)


def _announce(seconds: list[float], images: int, batch_size: int, saves: bool) -> None:
    """Tell the user how long it should take. `seconds` has a value for each attack that runs."""
    message = f"Auditing {images:,} images should take {_about(sum(seconds))}."
    if saves:
        longest = max(seconds) * min(FULL_BATCHES * batch_size / images, 1)
        message += (
            " What is already saved is not done again. The longest stretch without saving should "
            f"be {_about(longest)}, and a smaller batch size shortens it."
        )
    notice(message)


def _about(seconds: float) -> str:
    return "under a minute" if seconds < 60 else f"about {duration_text(seconds)}"


def _names(given: Mapping[str, str], images: Any, **models: Any) -> dict[str, str | float]:
    """What the user calls the models and the data, or else their functions' or classes' names."""
    for key in given.keys() - {*models, "data"}:
        raise ValueError(unknown("key of `names`", key, [*models, "data"]))
    names: dict[str, str | float] = {
        f"{role}_model": given.get(role, getattr(model, "__name__", type(model).__name__))
        for role, model in models.items()
        if model is not None
    }
    dataset = images.dataset if isinstance(images, DataLoader) else images
    usual = type(dataset).__name__ if isinstance(dataset, Dataset) else "not named"
    return names | {"data": given.get("data", usual)}


def _agree(models: Mapping[str, nn.Module], images: Iterable[Tensor | None], size: int) -> bool:
    """Whether the defended model gives exactly the baseline's outputs, under the same seeds."""
    return all(
        seeded_outputs(models[DEFENDED], x, size).equal(seeded_outputs(models[BASELINE], x, size))
        for x in images
        if x is not None
    )


def _images(data: Any) -> Images:
    is_pair = isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "shape")
    return Images(*data) if is_pair else Images(data, None)


def _can_transfer(baseline: nn.Module, defended: nn.Module, images: Tensor) -> bool:
    """Whether the baseline has input gradients, and takes the defended model's kind of tensor."""
    with frozen(baseline), frozen(defended), seeded("transfer"), torch.enable_grad():
        source, victim = (Target(model, len(images), images) for model in (baseline, defended))
        if (source.device, source.dtype) != (victim.device, victim.dtype):
            return False
        return has_gradient(source, images.to(source.device, source.dtype))


def _noise_of_equal_cost(
    models: Mapping[str, nn.Module],
    clean: Mapping[str, Result],
    images: Tensor,
    labels: Tensor,
    batch_size: int,
) -> float:
    """The deviation of pixel noise that costs the baseline what the defence costs.

    Disagreement between draws is the steadier measure, since two trainings differ in accuracy by
    chance. It misses what a defence loses on every draw, so a clear loss is matched as well.
    """
    costs = [partial(disagreement, images=images, batch_size=batch_size)]
    if paired_difference(clean[BASELINE], clean[DEFENDED]).low > 0:
        costs.append(partial(error_rate, images=images, labels=labels, batch_size=batch_size))
    noisy = partial(PixelNoise, models[BASELINE])
    return max(match_strength(noisy, cost, cost(models[DEFENDED])) for cost in costs)


def _strongest(by_budget: Mapping[int, dict[str, Result]]) -> dict[str, Result]:
    """The results at the full budget, with the smaller budgets' images in `adaptive` too."""
    *smaller, full = by_budget.values()
    others = [results[attack] for results in smaller for attack in QUERY_ATTACKS]
    worst = worst_case([full["adaptive"], *others])
    worst = replace(worst, settings=full["adaptive"].settings, turns=full["adaptive"].turns)
    if full["adaptive"].adversarial is not None:  # each image is the one whose outcome was taken
        sources = sorted([full["adaptive"], *others], key=lambda result: result.accuracy)
        worst.adversarial = torch.stack(
            [
                next(each.adversarial[row] for each in sources if each.correct[row] == count)
                for row, count in enumerate(worst.correct)
            ]
        )
    return full | {"adaptive": worst}


def _method(adaptive: Result, effort: _Effort) -> list[str]:
    through_baseline = " and through the baseline too" if "transfer" in adaptive.settings else ""
    sentences = [
        f"An attacker may change an image by {radius(adaptive.eps, adaptive.norm)}. Pixels run "
        "from 0 to 1.",
        "Stock Square (`square`) is the attack as published. It repaints random squares, keeps "
        f"those that lower the right class's score, and has {effort.queries:,} queries an image.",
        "The adaptive black-box attack (`query_adaptive`) takes, for each image, the worst of "
        "several attacks that see only the logits. Each attacks the images that are not yet "
        f"broken, with {effort.queries:,} queries for an image. Its queries may go beyond ε, but "
        "the image that it returns does not.",
        "The adaptive white-box attack (`adaptive`) also follows gradients, for "
        f"{effort.steps} steps{through_baseline}, and takes the worst of everything that was run.",
        "An accuracy is an upper bound: it says what these attackers failed to do. The intervals "
        "count the choice of images, and not how another training of the models would differ.",
    ]
    if effort.label_only:
        sentences.insert(
            2,
            "The adaptive label-only attack (`label_adaptive`) sees only the predicted class, and "
            f"has {effort.queries:,} queries.",
        )
    if adaptive.draws > 1:
        sentences.append(
            f"The defended model is random, so each image is scored on {adaptive.draws} fresh "
            f"draws. After the white-box attack, {adaptive.persistent_accuracy:.1%} of the images "
            "are right on all of them. That is the accuracy if an attacker may try that many times."
        )
    if adaptive.checks:
        passed = sum(check["passed"] for check in adaptive.checks)
        sentences.append(
            f"On the defended model, {passed} of {len(adaptive.checks)} checks of the attacks "
            "passed. One of them, for example, is that twice as many steps change little."
        )
    return sentences
