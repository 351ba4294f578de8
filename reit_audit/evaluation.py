"""`evaluate`: attacks and honest scores for any classifier, random or not."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import Attack, resolve_settings
from reit_audit.attacks.own import check_call, read_attacks
from reit_audit.callables import as_module
from reit_audit.cautions import add_cautions
from reit_audit.gradients import examine_gradient
from reit_audit.images import Images
from reit_audit.reit import search_passes
from reit_audit.results import Result
from reit_audit.sanity import audit_checks
from reit_audit.session import Chunk, Session, check_bound
from reit_audit.target import Target
from reit_core.runtime import ranks
from reit_core.runtime.devices import explaining_memory, frozen, repeatable, true_float32
from reit_core.runtime.fingerprints import fingerprint
from reit_core.runtime.seeds import digest, seeded
from reit_core.runtime.settings import Count, Natural, Number, Radius, StrictSettings

PROBE_IMAGES = 8  # show what kind of model it is
SAMPLE_IMAGES = 64  # show whether its gradient and its outputs suit the attacks
_NORMS = {"linf": "Linf", "inf": "Linf", "l∞": "Linf", "∞": "Linf", "l2": "L2", "2": "L2"}
_MEMORY_ADVICE = (
    "Lower the batch size (in a study, eval_batch_size). Training is kept, and attacks start again."
)
_REFUSALS = {
    "gradient": "needs input gradients, and the model gives none. `adaptive` and `query_adaptive` "
    "go on without them, and `stand_in` takes a differentiable model for the backward pass",
    "mean field": "needs a fixed model, or one whose only noise is `entangle`'s. `adaptive` runs "
    "the attacks that apply",
    "surrogates": "needs other models to attack: give `surrogates`",
}


class EvaluationWarning(UserWarning):
    """An accuracy may not mean what it seems to. The text is also in `Result.warnings`."""


class _Options(StrictSettings):
    seed: Natural
    draws: Count
    batch_size: Count
    compile: bool | None
    search_precision: Literal["auto", "float32", "float16"]


class _PixelRadius(StrictSettings):
    eps: Radius


class _Length(StrictSettings):
    eps: Number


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
    search_precision: str = "auto",
    out: str | os.PathLike[str] | None = None,
    progress: bool | str = True,
) -> dict[str, Result]:
    """Attack `model`, in eval mode on its own device, and score each attack on fresh draws.

    `model` is a module or a function from images to logits. `images` are floats in [0, 1] of shape
    (N, C, H, W), or a Dataset or DataLoader of (image, label). `norm` is "Linf" or "L2".

    Each of `attacks` is a name, a function `(model, images, labels, eps)`, an object of
    torchattacks, an `Attack`, a tensor of attacked images, or a dict that names any of these.
    `settings` changes an attack's arguments, as in {"square": {"n_queries": 100}}. `stand_in` is
    a differentiable model for the backward pass (BPDA), and `surrogates` are models to transfer
    from. `sanity` adds the checks that rerun the audit.

    `compile` and `search_precision` speed up the attacks' searches, by default on a GPU only; the
    scores are always the eager model's. With `out`, the same call resumes from that folder. The
    model and the global generators are left as they were.
    """
    names, catalog = read_attacks(attacks)
    reserves = [part for name in names if name in catalog for part in catalog[name].reserves]
    resolved = resolve_settings([*names, *reserves], settings or {}, catalog)
    for name in names:
        check_call(catalog[name], resolved[name])
    ball = read_bound(eps, norm)
    options = _Options.read(
        {
            "seed": seed,
            "draws": draws,
            "batch_size": batch_size,
            "compile": compile,
            "search_precision": search_precision,
        }
    )
    model = as_module(model)
    stand_in = None if stand_in is None else as_module(stand_in, "stand-in")
    surrogates = _as_modules(surrogates)

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(seeded("evaluate"))
        stack.enter_context(explaining_memory(_MEMORY_ADVICE))
        for module in (model, stand_in, *surrogates):
            if module is not None:
                stack.enter_context(frozen(module))
        source = images if isinstance(images, Images) else Images(images, labels)
        sample, _ = source.read(0, min(SAMPLE_IMAGES, options.batch_size))
        stack.enter_context(true_float32(next(model.parameters(), sample).device))
        target = _target(model, stand_in, surrogates, sample, options.batch_size)
        sample = sample.to(target.device, target.dtype)
        stack.enter_context(repeatable(target, sample[:PROBE_IMAGES]))
        _check_all_images(source, target, ball, [catalog[name] for name in names])

        ranks.join(target.device)
        session = Session(
            target=target,
            images=source,
            seed=options.seed,
            draws=options.draws if target.random else 1,
            has_mean_field=target.has_mean_field,
            folder=None if out is None else Path(out) / _identity(target, sample[:PROBE_IMAGES]),
            progress=progress,
            keep_images=keep_images,
            norm=ball.norm,
            attacks=catalog,
            search_passes=search_passes(
                model,
                min(options.batch_size, source.count),
                target.device,
                options.compile,
                options.search_precision,
            ),
        )
        if any(catalog[name].sees == "weights" and catalog[name].images is None for name in names):
            session.gradient = examine_gradient(target, sample, ball)
            target.mends_gradients = session.gradient.word != "sound"
        results = _run(session, names, ball, resolved)
        if sanity and "adaptive" in results:
            results["adaptive"].checks += audit_checks(session, results)
        add_cautions(session, results, sample)

    for name in names:
        for message in results[name].warnings:
            warnings.warn(message, EvaluationWarning, stacklevel=2)
    return {name: results[name] for name in (*names, *results)}


def read_bound(eps: Any, norm: Any) -> Ball:
    spelling = str(norm).lower().removesuffix(".0").translate(str.maketrans("", "", "_- "))
    if spelling not in _NORMS:
        raise ValueError(f'Cannot use norm={norm!r}: choose "Linf" or "L2".')
    if isinstance(eps, list | tuple | range) or getattr(eps, "ndim", 0) > 0:
        raise ValueError("`evaluate` takes one eps. For several, use reit_audit.accuracy_curve.")
    kind = _PixelRadius if _NORMS[spelling] == "Linf" else _Length
    return Ball(kind.read({"eps": eps}).eps, _NORMS[spelling])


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
    if not target.random:  # saturated outputs show their noise only on images near the boundary
        target.look_for_noise(sample, 3)
    for other in others:
        if (other.classes, other.device) != (target.classes, target.device):
            raise ValueError(
                f"A surrogate must have the model's {target.classes} classes, on {target.device}. "
                f"This one has {other.classes}, on {other.device}."
            )
        if examine_gradient(other, sample[:PROBE_IMAGES], Ball(0)).word == "absent":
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


def _check_all_images(source: Images, target: Target, ball: Ball, attacks: list[Attack]) -> None:
    shape = (source.count, *source.read(0, 1)[0].shape[1:])
    if ball.norm == "L2" and ball.eps >= (diagonal := math.sqrt(math.prod(shape[1:]))):
        raise ValueError(
            f"Cannot use eps={ball.eps:g}: no two images are more than {diagonal:.3g} apart in L2, "
            f"as pixels run from 0 to 1. Is it {ball.eps:g}/255?"
        )
    made_elsewhere = [attack for attack in attacks if attack.images is not None]
    for attack in made_elsewhere:
        if tuple(attack.images.shape) != shape:
            raise ValueError(
                f"The images of {attack.label} must have the shape of the clean ones, {shape}, "
                f"not {tuple(attack.images.shape)}."
            )
    for start in range(0, source.count, target.batch_size):
        x, y = source.read(start, target.batch_size)
        if not 0 <= y.min() <= y.max() < target.classes:
            raise ValueError(
                f"Labels must run from 0 to {target.classes - 1}, as the model has "
                f"{target.classes} logits, but they include {y.min() if y.min() < 0 else y.max()}."
            )
        for attack in made_elsewhere:
            check_bound(attack, attack.images[start : start + len(x)], Chunk(start, x, y), ball)


def _identity(target: Target, probe: Tensor) -> str:
    """The models and our code, as they are in memory. The answers speak for what that misses."""
    models = [target.model, target.stand_in, [other.model for other in target.surrogates]]
    with seeded("probe", model=target.model), torch.no_grad():
        answers = target(probe).round(decimals=2) + 0
    return digest(fingerprint(models, evaluate).digest, answers, target.has_mean_field)


def _run(
    session: Session, names: list[str], ball: Ball, settings: dict[str, dict[str, Any]]
) -> dict[str, Result]:
    for name in names:
        for need in session.lacks(name):
            raise ValueError(f"{name} {_REFUSALS[need]}.")
    count, results = session.images.count, {}
    if worst_cases := [name for name in names if session.attacks[name].parts]:
        results = session.run_together(worst_cases, ball.eps, settings, count)  # and their parts
    for name in names:
        if name not in results:
            results |= session.run(name, ball.eps, settings, count)
    return results
