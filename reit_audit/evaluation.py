"""`evaluate`, which attacks any classifier, random or not, and scores it on fresh draws."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from reit_audit.abstaining import Abstain, read_abstain
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import check_call, read_attacks, resolve_settings
from reit_audit.attacks.plan import Task
from reit_audit.attacks.scores import FEWEST_QUERIES
from reit_audit.callables import Function, as_module
from reit_audit.checks import (
    check_all_images,
    check_batch_independence,
    check_helpers,
    check_layout,
    explaining_failures,
    requiring_no_state,
    try_batch_sizes,
)
from reit_audit.comparison import accuracy
from reit_audit.doubts import add_doubts
from reit_audit.examination import PROBE_IMAGES, examine, knowing_its_batches, look
from reit_audit.images import Images
from reit_audit.reit import require_tokens, search_pass, token_warnings
from reit_audit.results import Cause, Doubt, Result
from reit_audit.resuming import chunks_in
from reit_audit.sanity import audit_checks
from reit_audit.session import Session
from reit_audit.target import Target
from reit_support import ranks
from reit_support.devices import (
    explaining_memory,
    like_weights,
    ordinary_torch,
    repeatable,
    true_float32,
)
from reit_support.gradients import attackable
from reit_support.seeds import seeded
from reit_support.settings import Count, Natural, Number, Radius, StrictSettings, read_value

SAMPLE_IMAGES = 64  # enough to examine its gradient and its outputs
_NORMS = {"linf": "Linf", "inf": "Linf", "l∞": "Linf", "∞": "Linf", "l2": "L2", "2": "L2"}
_MEMORY_ADVICE = (
    "Lower the batch size (in a study, eval_batch_size). Training is kept, and attacks start again."
)
_REFUSALS = {
    "gradient": "needs input gradients, and the model gives none. `adaptive` and `query_adaptive` "
    "go on without them, and `stand_in` takes a differentiable model for the backward pass",
    "mean field": "needs a deterministic model, or one whose only noise is `entangle`'s. "
    "`adaptive` runs the attacks that apply",
    "members": "needs a model that picks one of two to eight deterministic models at random",
    "surrogates": "needs other models to attack: give `surrogates`",
}


class EvaluationWarning(UserWarning):
    """An accuracy may not mean what it seems to. The text is also in `Result.warnings`."""


class Options(StrictSettings):
    """What all the attacks of one call share."""

    seed: Natural
    draws: Count
    batch_size: Count
    compile: bool | None
    keep_images: bool
    deadline: float | None


def evaluate(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    attacks: Any = ("clean", "square", "adaptive"),
    eps: float = 8 / 255,
    norm: str = "Linf",
    seed: int = 0,
    draws: int = 20,
    batch_size: int = 256,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    stand_in: Any = None,
    surrogates: Any = (),
    abstain: int | str | None = None,
    sanity: bool = True,
    keep_images: bool = False,
    compile: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool | str = True,
    deadline: float | None = None,
) -> dict[str, Result]:
    """Attack `model` on its own device, and score each attack on fresh draws.

    `model` is a module or a function from images to logits. It runs in eval mode, but for parts
    that you have put back in train mode, as for MC dropout. `images` are floats in [0, 1] of shape
    (N, C, H, W), or a Dataset or DataLoader of (image, label). `norm` is "Linf" or "L2".

    Each of `attacks` is a name, a function `(model, images, labels, eps)`, an object of
    torchattacks, an `Attack`, a tensor of attacked images, or a dict that names any of these.
    `settings` changes an attack's arguments, as in {"square": {"n_queries": 100}}. `stand_in` is
    a differentiable model for the backward pass (BPDA), and `surrogates` are models to transfer
    from. `sanity` adds the checks that rerun the audit. An adaptive attack is the worst case, image
    by image, of its own parts and every bounded attack of this call that sees no more than it does.

    `abstain` is the number of the output by which the model declines to answer, or "tie" if no
    class then leads. The attacks then aim at an answer that is accepted and wrong.

    `compile` speeds up the attacks' searches, by default on a GPU only. Scores always come from
    the eager model. With `out`, the same call resumes from that folder, and after `deadline`, a
    value of time.time(), it raises `OutOfTime` as soon as the chunk in hand is saved. The model and
    the global generators are left as they were.
    """
    task = read_task(attacks, settings, eps, norm)
    given = {"seed": seed, "draws": draws, "batch_size": batch_size, "compile": compile}
    options = Options.read(given | {"keep_images": keep_images, "deadline": deadline})
    if deadline is not None and out is None:
        raise ValueError("With a deadline, give a folder as `out`, where the work is kept.")
    model, helpers = as_module(model), read_helpers(stand_in, surrogates, abstain)
    with session_for(model, images, labels, task, options, out, **helpers) as session:
        results = attack_all(replace(session, progress=progress), task, sanity)
    for message in dict.fromkeys(text for result in results.values() for text in result.warnings):
        warnings.warn(message, EvaluationWarning, stacklevel=2)
    return results


def read_task(
    attacks: Any, settings: Mapping[str, Mapping[str, Any]] | None, eps: Any, norm: Any
) -> Task:
    names, catalog = read_attacks(attacks)
    resolved = resolve_settings(names, settings or {}, catalog)
    for name in names:
        check_call(catalog[name], resolved[name])
    return Task(names, catalog, resolved, read_bound(eps, norm))


def read_helpers(stand_in: Any, surrogates: Any, abstain: Any) -> dict[str, Any]:
    """What the user says about the model, as the arguments of `session_for`."""
    single = callable(surrogates) and not isinstance(surrogates, nn.ModuleList)
    others = [surrogates] if single else surrogates or ()
    return {
        "stand_in": None if stand_in is None else as_module(stand_in, "stand-in"),
        "surrogates": [as_module(each, "surrogate") for each in others],
        "abstain": read_abstain(abstain),
    }


@contextmanager
def session_for(
    model: nn.Module,
    images: Any,
    labels: Any,
    task: Task,
    options: Options,
    out: str | os.PathLike[str] | None,
    *,
    stand_in: nn.Module | None = None,
    surrogates: Sequence[nn.Module] = (),
    abstain: Abstain = None,
) -> Iterator[Session]:
    """Examine the model, and refuse it if the task's attacks would give a wrong number."""
    size, attacks = options.batch_size, [task.catalog[name] for name in task.names]
    with ExitStack() as stack:
        stack.enter_context(ordinary_torch())
        stack.enter_context(seeded("evaluate"))
        stack.enter_context(explaining_memory(_MEMORY_ADVICE))
        source = images if isinstance(images, Images) else Images(images, labels)
        sample, sample_labels = source.read(0, min(SAMPLE_IMAGES, size))
        sample = like_weights(model, sample)
        stack.enter_context(true_float32(sample.device))
        if sample.dtype == torch.float32:  # torchattacks makes its tensors in the default type
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        for module in (model, stand_in, *surrogates):
            if module is not None:
                stack.enter_context(attackable(module, like_weights(module, sample[:2])))
        check_layout(sample, attacks)

        with explaining_failures(model, sample):
            others = [look(Target(each, size, sample), sample) for each in surrogates]
            target = Target(
                model, size, sample, stand_in=stand_in, surrogates=others, abstain=abstain
            )
            stack.enter_context(repeatable(sample[:PROBE_IMAGES], target, *others))
            watching = requiring_no_state(knowing_its_batches(target, sample), sample)
            stack.enter_context(watching)
            target = look(target, sample)
            try_batch_sizes(target, sample)
            check_helpers(target, sample)
        check_all_images(source, target, task.ball, attacks)
        target = examine(target, sample, task.ball, set(_findings_for(task)))
        doubts = check_batch_independence(target, sample) + _token_doubts(
            target, sample, sample_labels
        )
        target = target.knowing(doubts=doubts)
        _require_needs(target, task)

        ranks.join(target.device)
        yield Session(
            target=target,
            images=source,
            seed=options.seed,
            draws=options.draws if target.random else 1,
            chunks=chunks_in(out, target, sample, task.ball, options.deadline),
            progress=False,
            keep_images=options.keep_images,
            search_pass=search_pass(model, min(size, source.count), target.device, options.compile),
        )


def attack_all(session: Session, task: Task, sanity: bool) -> dict[str, Result]:
    """The task's results on all the images, with their checks and warnings."""
    target = session.target
    results = session.run(task, session.images.count)
    if sanity and "adaptive" in results:
        results["adaptive"].checks += audit_checks(session, results["adaptive"])
    sample = session.images.read(0, min(SAMPLE_IMAGES, target.batch_size))[0]
    add_doubts(target, task, results, sample.to(target.device, target.dtype))
    return results


def accuracy_curve(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    eps: Iterable[float | str],
    attacks: Any = ("adaptive",),
    norm: str = "Linf",
    sanity: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """A row for each attack and each ε, with the accuracy in percent and its 95% interval.

    The arguments are `evaluate`'s, and the column `result` holds what it returned. Each ε is an
    evaluation of its own, so noise can make the curve rise within its interval.
    """
    if isinstance(eps, str) or not isinstance(eps, Iterable):
        raise ValueError(f"Give eps as a list, such as [0, 4/255, 8/255], not {eps!r}.")
    radii = sorted({read_bound(radius, norm).eps for radius in eps})
    if not radii:
        raise ValueError("Give at least one eps.")
    source, (names, _) = Images(images, labels), read_attacks(attacks)
    rows = []
    for radius in radii:
        results = evaluate(
            model, source, eps=radius, attacks=attacks, norm=norm, sanity=sanity, **options
        )
        for name in names:
            result = results[name]
            row = {"attack": name, "norm": result.norm, "eps": radius}
            rows.append(row | accuracy(result).columns("accuracy") | {"result": result})
    return pd.DataFrame(rows)


def read_bound(eps: Any, norm: Any) -> Ball:
    spelling = str(norm).lower().removesuffix(".0").translate(str.maketrans("", "", "_- "))
    if spelling not in _NORMS:
        raise ValueError(f'Cannot use norm={norm!r}: choose "Linf" or "L2".')
    if isinstance(eps, list | tuple | range) or getattr(eps, "ndim", 0) > 0:
        raise ValueError("`evaluate` takes one eps. For several, use reit_audit.accuracy_curve.")
    kind = Radius if _NORMS[spelling] == "Linf" else Number
    return Ball(read_value("eps", eps, kind), _NORMS[spelling])


def _findings_for(task: Task) -> Iterator[str]:
    attacks = [task.catalog[name] for name in task.names]
    if any(attack.sees == "weights" and attack.images is None for attack in attacks):
        yield "gradient"
    if "by_member" in task.settings:
        yield "members"
    may_add_probes = any("boundary_probes" in attack.parts for attack in attacks)
    if may_add_probes and task.settings["boundary_probes"]["n_queries"] >= FEWEST_QUERIES:
        yield "reshaped scores"


def _token_doubts(target: Target, x: Tensor, y: Tensor) -> list[Doubt]:
    # A function may name an entangled model that it does not use.
    if not any(isinstance(module, Function) for module in target.model.modules()):
        require_tokens(target.model)
    texts = token_warnings(target.model, x, y.to(x.device)) if target.random else []
    return [Doubt(Cause.OTHER, text) for text in texts]


def _require_needs(target: Target, task: Task) -> None:
    offered = {
        "gradient": target.found.has_gradient,
        "mean field": target.found.has_mean_field,
        "members": len(target.found.members) > 0,
        "surrogates": len(target.surrogates) > 0,
    }
    for name in task.names:
        for need in task.catalog[name].needs:
            if not offered[need]:
                raise ValueError(f"{name} {_REFUSALS[need]}.")
