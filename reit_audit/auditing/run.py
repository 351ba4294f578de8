"""`audit`: the same attackers on a defence, on its baseline, and on pixel noise of equal cost."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from reit_audit.attacks.catalog import read_attacks
from reit_audit.attacks.own import aimed_at
from reit_audit.attacks.plan import Task
from reit_audit.auditing.figure import query_curve
from reit_audit.auditing.report import BASELINE, DEFENDED, NOISE, AuditReport
from reit_audit.auditing.sentences import how_it_was_measured
from reit_audit.callables import as_module
from reit_audit.checks import require_same_classes
from reit_audit.combining import lowest
from reit_audit.defences import PixelNoise, disagreement, error_rate, match_strength
from reit_audit.duration import Pace
from reit_audit.evaluation import Options, attack_all, read_helpers, read_task, session_for
from reit_audit.examination import seeded_outputs
from reit_audit.images import Images
from reit_audit.results import Result, paired_difference
from reit_audit.session import FULL_BATCHES, Session
from reit_support.devices import like_weights, ordinary_torch
from reit_support.progress import duration_text, notice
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

    def tasks(self, attacks: Any, given: Any, eps: Any, norm: Any) -> dict[int, Task]:
        """What runs at each budget of queries. The last has every attack, and the user's too."""
        tasks = {}
        for budget in (max(tenths * self.queries // 10, 1) for tenths in (1, 3, 10)):
            queries, apgd = (
                {"n_queries": budget},
                {"steps": self.steps, "draws": self.gradient_draws},
            )
            settings = dict.fromkeys((*QUERY_ATTACKS, "label_adaptive"), queries)
            settings |= {"eot_apgd": apgd, "transfer": apgd}
            settings["mean_field"] = {"steps": self.steps} | queries
            names: list[Any] = [*QUERY_ATTACKS]
            if budget == self.queries:
                names = ["clean", "square", *["label_adaptive"] * self.label_only]
                names += ["query_adaptive", *_as_list(attacks), "adaptive"]
                settings |= {k: settings.get(k, {}) | dict(v) for k, v in (given or {}).items()}
            tasks[budget] = read_task(names, settings, eps, norm)
        return tasks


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
    attacks: Any = (),
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    abstain: int | str | None = None,
    validation: Any = None,
    stand_in: Any = None,
    surrogates: Any = (),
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
    who sees only the predicted class, and each of `attacks` gets a row and joins `adaptive`.

    With `out`, the same call resumes from that folder. After `time_limit` seconds it raises
    `OutOfTime`, as soon as the work in hand is saved. `title` heads the page, and `names` says
    what the tables and the figure call the "defended" model, the "baseline", the "stand_in" and
    the "data". The other arguments are `evaluate`'s. `stand_in` and `abstain` are for the defended
    model alone.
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
    options = Options.read(
        {"seed": seed, "draws": draws, "batch_size": batch_size, "compile": compile}
        | {"keep_images": keep_images, "deadline": deadline_in(effort.time_limit)}
    )
    source, tasks = Images(images, labels), effort.tasks(attacks, settings, eps, norm)
    full, sample = tasks[effort.queries], source.read(0, options.batch_size)[0]
    matching = (source if validation is None else _images(validation)).read(0, MATCHING_IMAGES)
    if matching[0].shape[1:] != sample.shape[1:]:
        shape = tuple(sample[0].shape)
        raise ValueError(f"Validation images must have the others' shape, {shape}.")
    models = {} if baseline is None else {BASELINE: as_module(baseline, "baseline")}
    models[DEFENDED] = as_module(defended, "defended model")
    helpers = read_helpers(stand_in, surrogates, abstain)
    about = _names(names or {}, images, defended=defended, baseline=baseline, stand_in=stand_in)

    with ExitStack() as stack:
        sessions: dict[str, Session] = {}

        def examine(name: str, model: nn.Module, **given: Any) -> None:
            folder = None if out is None else Path(out, name.replace(" ", "_"))
            given = {"surrogates": helpers["surrogates"]} | given
            opening = session_for(model, source, None, full, options, folder, **given)
            sessions[name] = stack.enter_context(opening)

        if baseline is not None:
            examine(BASELINE, models[BASELINE])
        # A defence may turn its gradient round, and whoever has the weights can take it off.
        transfers = baseline is not None and _can_transfer(sessions[BASELINE], models, sample)
        others = [models[BASELINE]] if transfers else []
        examine(
            DEFENDED, models[DEFENDED], **helpers | {"surrogates": others + helpers["surrogates"]}
        )
        if baseline is not None:
            require_same_classes(sessions[DEFENDED].target, sessions[BASELINE].target)
        if progress:
            _announce(sessions, tasks.values(), sample, saves=out is not None)

        noise, seems_idle = None, False
        if baseline is not None:
            noise = _noise_of_equal_cost(sessions, full, *matching)
            examine(NOISE, PixelNoise(models[BASELINE], noise))
            # A defence may act on attacked images alone, so only those can show that there is none.
            seems_idle = _agree(models, [sample], options.batch_size)
        runs: dict[str, dict[int, dict[str, Result]]] = {name: {} for name in sessions}
        for number, (budget, name) in enumerate(product(tasks, sessions), 1):
            heading = f"{number} of {len(tasks) * len(sessions)}: {name}, {budget:,} queries"
            keeps = keep_images or (seems_idle and name != NOISE and budget == effort.queries)
            session = replace(sessions[name], progress=progress and heading, keep_images=keeps)
            with ExitStack() as aims:
                for attack in full.catalog.values():
                    model = session.target.model
                    aims.enter_context(aimed_at(model, attack.search, built_on=models.values()))
                runs[name][budget] = attack_all(session, tasks[budget], sanity=name != NOISE)

    attacked = (each.adversarial for name in models for each in runs[name][effort.queries].values())
    is_active = not (seems_idle and _agree(models, attacked, options.batch_size))
    results = {name: _with_smaller_budgets(by_budget) for name, by_budget in runs.items()}
    worst = results[DEFENDED]["adaptive"]
    about |= {"images": source.count, "eps": worst.eps, "norm": worst.norm}
    about |= {"queries": effort.queries, "steps": effort.steps}
    return AuditReport(
        results=results,
        curve=query_curve({name: runs[name] | {effort.queries: results[name]} for name in runs}),
        noise=noise,
        classes=sessions[DEFENDED].target.classes,
        title=title,
        method=how_it_was_measured(
            results[DEFENDED], effort.queries, effort.steps, transfers, noise, validation is None
        ),
        about=about,
        labels={name: full.catalog[name].label for name in full.names},
        names={role: names[role] for role in models if names and role in names},
        is_active=is_active,
        clean=source.read(0, source.count) if keep_images else None,
    )


def _as_list(attacks: Any) -> list[Any]:
    """The user's attacks, by their names."""
    if isinstance(attacks, list | tuple) and not attacks:
        return []
    names, catalog = read_attacks(attacks)
    further = (name for name in names if name != "adaptive")  # which has the last row
    return [{n: catalog[n]} if n in catalog and catalog[n].is_own else n for n in further]


def _announce(
    sessions: Mapping[str, Session], tasks: Iterable[Task], sample: Tensor, saves: bool
) -> None:
    """Tell the user how long it should take."""
    session = sessions[DEFENDED]
    images, draws = session.images.count, max(each.draws for each in sessions.values())
    seconds = [
        taken
        for pace, task in product(_paces(sessions, sample), tasks)
        for taken in pace.of_task(task, images, draws)
    ]
    message = f"Auditing {images:,} images should take {_about(sum(seconds))}."
    if saves:
        longest = max(seconds) * min(FULL_BATCHES * session.target.batch_size / images, 1)
        message += (
            " What is already saved is not done again. The longest stretch without saving should "
            f"be {_about(longest)}, and a smaller batch size shortens it."
        )
    notice(message)


def _paces(sessions: Mapping[str, Session], sample: Tensor) -> Iterator[Pace]:
    for name, session in sessions.items():
        yield Pace(session.target, sample, session.search_pass)
        if name == BASELINE:  # pixel noise takes no time, but makes it random
            noisy = session.target.knowing(random=True, has_mean_field=False)
            yield Pace(noisy, sample, session.search_pass)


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


def _can_transfer(baseline: Session, models: Mapping[str, nn.Module], images: Tensor) -> bool:
    """Whether the baseline has input gradients, and takes the defended model's kind of tensor."""
    source, like = baseline.target, like_weights(models[DEFENDED], images[:1])
    return source.found.has_gradient and (source.device, source.dtype) == (like.device, like.dtype)


def _noise_of_equal_cost(
    sessions: Mapping[str, Session], task: Task, images: Tensor, labels: Tensor
) -> float:
    """The deviation of pixel noise that costs the baseline what the defence costs.

    Disagreement between draws is the steadier measure, since two trainings differ in accuracy by
    chance. It misses what a defence loses on every draw, so a clear loss is matched as well.
    """
    defended = sessions[DEFENDED].target
    on_images: dict[str, Any] = {"images": images, "batch_size": defended.batch_size}
    costs: list[Callable[[nn.Module], float]] = [partial(disagreement, **on_images)]
    plain, ours = (
        sessions[name].run(task._replace(names=["clean"]), sessions[name].images.count)["clean"]
        for name in (BASELINE, DEFENDED)
    )
    if paired_difference(plain, ours).low > 0:
        costs.append(partial(error_rate, labels=labels, **on_images))
    noisy = partial(PixelNoise, sessions[BASELINE].target.model)
    return max(match_strength(noisy, cost, cost(defended)) for cost in costs)


def _with_smaller_budgets(by_budget: Mapping[int, dict[str, Result]]) -> dict[str, Result]:
    """The results at the full budget. No adaptive attack stands above a point of the curve."""
    *smaller, full = by_budget.values()
    curve = [results[attack] for results in smaller for attack in QUERY_ATTACKS]
    black_box = lowest([full["query_adaptive"], *curve])
    return full | {"query_adaptive": black_box, "adaptive": lowest([full["adaptive"], black_box])}
