"""`evaluate`, which attacks any classifier, random or not, and scores it on fresh draws."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import check_call, read_attacks, resolve_settings
from reit_audit.attacks.ensemble import find_members
from reit_audit.attacks.scores import FEWEST_QUERIES, has_reshaped_scores
from reit_audit.callables import Function, as_module
from reit_audit.checks import (
    add_cautions,
    check_all_images,
    check_batch_independence,
    check_layout,
    explaining_failures,
    requiring_no_state,
    try_batch_sizes,
)
from reit_audit.comparison import accuracy
from reit_audit.gradients import examine_gradient, has_gradient
from reit_audit.images import Images
from reit_audit.reit import require_tokens, search_pass, token_warnings
from reit_audit.results import Result
from reit_audit.resuming import model_folder
from reit_audit.sanity import audit_checks
from reit_audit.session import Session
from reit_audit.target import Target, like_weights
from reit_support import ranks
from reit_support.devices import explaining_memory, ordinary_torch, repeatable, true_float32
from reit_support.modes import frozen
from reit_support.seeds import seeded
from reit_support.settings import Count, Natural, Number, Radius, StrictSettings, read_value

PROBE_IMAGES = 8  # enough to find out what kind of model it is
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


class _Options(StrictSettings):
    seed: Natural
    draws: Count
    batch_size: Count
    compile: bool | None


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
    from. `sanity` adds the checks that rerun the audit. "adaptive" is the worst case, image by
    image, of its own parts and every other bounded attack of this call.

    `compile` speeds up the attacks' searches, by default on a GPU only. Scores always come from
    the eager model. With `out`, the same call resumes from that folder, and after `deadline`, a
    value of time.time(), it raises `OutOfTime` as soon as the chunk in hand is saved. The model and
    the global generators are left as they were.
    """
    names, catalog = read_attacks(attacks)
    reserves = [part for name in names if name in catalog for part in catalog[name].reserves]
    resolved = resolve_settings([*names, *reserves], settings or {}, catalog)
    for name in names:
        check_call(catalog[name], resolved[name])
    ball = read_bound(eps, norm)
    options = _Options.read(
        {"seed": seed, "draws": draws, "batch_size": batch_size, "compile": compile}
    )
    model = as_module(model)
    stand_in = None if stand_in is None else as_module(stand_in, "stand-in")
    surrogates = _as_modules(surrogates)

    with ExitStack() as stack:
        stack.enter_context(ordinary_torch())
        stack.enter_context(seeded("evaluate"))
        stack.enter_context(explaining_memory(_MEMORY_ADVICE))
        for module in (model, stand_in, *surrogates):
            if module is not None:
                stack.enter_context(frozen(module))
        source = images if isinstance(images, Images) else Images(images, labels)
        sample, sample_labels = source.read(0, min(SAMPLE_IMAGES, options.batch_size))
        like = like_weights(model, sample[:1])
        stack.enter_context(true_float32(like.device))
        if like.dtype == torch.float32:  # torchattacks makes its tensors in the default type
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        check_layout(sample, [catalog[name] for name in names])
        with explaining_failures(model, sample):
            target = _target(model, stand_in, surrogates, sample, options.batch_size)
        sample = sample.to(target.device, target.dtype)
        stack.enter_context(repeatable(sample[:PROBE_IMAGES], target, *target.surrogates))
        stack.enter_context(requiring_no_state(target, sample))
        doubts = check_batch_independence(target, sample)
        check_all_images(source, target, ball, [catalog[name] for name in names])
        if not any(isinstance(module, Function) for module in model.modules()):
            require_tokens(model)  # a function may name an entangled model that it does not use
        if target.random:
            doubts += token_warnings(model, sample, sample_labels.to(target.device))

        ranks.join(target.device)
        session = Session(
            target=target,
            images=source,
            seed=options.seed,
            draws=options.draws if target.random else 1,
            folder=None
            if out is None
            else model_folder(Path(out).expanduser(), target, sample, ball),
            progress=progress,
            keep_images=keep_images,
            norm=ball.norm,
            attacks=catalog,
            deadline=deadline,
            search_pass=search_pass(
                model, min(options.batch_size, source.count), target.device, options.compile
            ),
        )
        if any(catalog[name].sees == "weights" and catalog[name].images is None for name in names):
            with target.fixed_if_possible():
                session.gradient = examine_gradient(target, sample, ball)
            target.mends_gradients = session.gradient.word != "sound"
        if "by_member" in resolved and not target.has_mean_field:
            target.ensemble_members = find_members(target, sample)
        if "boundary_probes" in reserves:
            affordable = resolved["boundary_probes"]["n_queries"] >= FEWEST_QUERIES
            with target.fixed_if_possible():
                session.reshaped_scores = affordable and has_reshaped_scores(target, sample, ball)
        results = _run(session, names, ball, resolved)
        if sanity and "adaptive" in results:
            results["adaptive"].checks += audit_checks(session, results)
        add_cautions(session, results, sample)

    for result in results.values():
        result.warnings += doubts
    for message in dict.fromkeys(text for name in names for text in results[name].warnings):
        warnings.warn(message, EvaluationWarning, stacklevel=2)
    return {name: results[name] for name in (*names, *results)}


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


def _as_modules(surrogates: Any) -> list[nn.Module]:
    single = callable(surrogates) and not isinstance(surrogates, nn.ModuleList)
    return [as_module(each, "surrogate") for each in ([surrogates] if single else surrogates or ())]


def _target(
    model: nn.Module,
    stand_in: nn.Module | None,
    surrogates: Sequence[nn.Module],
    sample: Tensor,
    batch_size: int,
) -> Target:
    probe = sample[:PROBE_IMAGES]
    others = [Target(surrogate, batch_size, probe) for surrogate in surrogates]
    target = Target(model, batch_size, probe, stand_in=stand_in, surrogates=others)
    sample = sample.to(target.device, target.dtype)
    try_batch_sizes(target, sample)
    if not target.random:  # saturated outputs show their noise only on images near the boundary
        target.look_for_noise(sample, 3)
    for other in others:
        if (other.classes, other.device) != (target.classes, target.device):
            raise ValueError(
                f"A surrogate must have the model's {target.classes} classes, on {target.device}. "
                f"This one has {other.classes}, on {other.device}."
            )
        if not has_gradient(other, sample[:PROBE_IMAGES]):
            raise ValueError("A surrogate must give input gradients, and this one gives none.")
        other.spent = target.spent
    if stand_in is not None:
        try:
            usable = target(sample[:PROBE_IMAGES].clone().requires_grad_()).requires_grad
        except RuntimeError as error:
            raise ValueError(f"The stand-in cannot take the images: {error}") from error
        if not usable:
            raise ValueError("The stand-in must give input gradients, and it gives none.")
    return target


def _run(
    session: Session, names: list[str], ball: Ball, settings: dict[str, dict[str, Any]]
) -> dict[str, Result]:
    for name in names:
        for need in session.lacks(name):
            raise ValueError(f"{name} {_REFUSALS[need]}.")
    count, results = session.images.count, {}
    together = [name for name in names if session.attacks[name].parts]
    if any(session.attacks[name].sees == "weights" for name in together):
        together = [name for name in names if session.attacks[name].bounded]
    else:  # a black-box worst case takes up the images of the user's black-box attacks
        parts = {part for name in together for part in session.parts(name)}
        together += [name for name in names if name in parts and session.attacks[name].is_own]
    if together:
        results = session.run_together(together, ball.eps, settings, count)
    for name in names:
        if name not in results:
            results |= session.run(name, ball.eps, settings, count)
    return results
