"""`evaluate`: attacks and honest scores for any classifier, random or not."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from reit_core.evaluation.catalog import ATTACKS, AUDIT, resolve_settings
from reit_core.evaluation.results import Result
from reit_core.evaluation.sanity import audit_checks, query_check
from reit_core.evaluation.session import Session
from reit_core.evaluation.stock import TARGETED_DLR_CLASSES
from reit_core.evaluation.target import Images, Target
from reit_core.method.sampler import entangled_layers, token_mode
from reit_core.runtime import ranks
from reit_core.runtime.devices import explaining_memory, frozen, true_float32
from reit_core.runtime.seeds import digest, seeded
from reit_core.runtime.settings import Count, Natural, Radius, StrictSettings

_MEMORY_ADVICE = (
    "Lower the batch size (in a study, eval_batch_size). Training is kept, and attacks start again."
)


class EvaluationWarning(UserWarning):
    """An accuracy may not mean what it seems to. The text is also in `Result.warnings`."""


class _Options(StrictSettings):
    eps: Radius
    seed: Natural
    draws: Count
    batch_size: Count


def evaluate(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    attacks: Sequence[str] = ("clean", "square", "adaptive"),
    eps: float = 8 / 255,
    seed: int = 0,
    draws: int = 20,
    batch_size: int = 256,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    sanity: bool = True,
    keep_images: bool = False,
    out: str | os.PathLike[str] | None = None,
    progress: bool | str = True,
) -> dict[str, Result]:
    """Attack `model`, in eval mode on its own device, and score each attack on fresh draws.

    `images` are floats in [0, 1] of shape (N, C, H, W), or a Dataset of (image, label).
    `settings` changes an attack's arguments, as in {"square": {"n_queries": 100}}. `sanity` adds
    the checks that rerun the audit. With `out`, the same call resumes from that folder.
    The model and the global generators are left as they were.
    """
    names = list(dict.fromkeys([attacks] if isinstance(attacks, str) else attacks))
    resolved = resolve_settings(names, settings or {})
    options = _Options.read({"eps": eps, "seed": seed, "draws": draws, "batch_size": batch_size})
    source = Images(images, labels)
    with torch.inference_mode(False), torch.enable_grad(), frozen(model), seeded("evaluate"):
        probe, _ = source.read(0, min(8, options.batch_size))
        device = next(model.parameters(), probe).device
        with true_float32(device), explaining_memory(_MEMORY_ADVICE):
            target = Target(model, options.batch_size, probe)
            _check_all_images(source, target)
            _check_gradients(target, probe, names)
            has_mean_field = _has_mean_field(target, probe)
            if "mean_field" in names and not has_mean_field:
                raise ValueError(
                    "mean_field needs a fixed model, or one whose only noise is `entangle`'s. "
                    "`adaptive` runs the attacks that apply."
                )
            ranks.join(device)
            folder = None if out is None else Path(out) / _fingerprint(target, probe)
            scoring_draws = options.draws if target.random else 1
            session = Session(
                *(target, source, options.seed, scoring_draws, has_mean_field),
                *(folder, progress, keep_images),
            )
            results: dict[str, Result] = {}
            for name in sorted(names, key=lambda name: name != "adaptive"):  # it yields its parts
                if name not in results:
                    results |= session.run(name, options.eps, resolved, source.count)
            if sanity and "adaptive" in results:
                results["adaptive"].checks += audit_checks(session, results)
    _add_warnings(results, names, target)
    return {name: results[name] for name in (*names, *AUDIT) if name in results}


def _check_all_images(source: Images, target: Target) -> None:
    for start in range(0, source.count, target.batch_size):
        _, y = source.read(start, target.batch_size)
        if not 0 <= y.min() <= y.max() < target.classes:
            raise ValueError(
                f"Labels must run from 0 to {target.classes - 1}, as the model has "
                f"{target.classes} logits, but they include {y.min() if y.min() < 0 else y.max()}."
            )


def _check_gradients(target: Target, probe: torch.Tensor, names: list[str]) -> None:
    if needy := [name for name in names if ATTACKS[name].sees == "weights"]:
        with seeded("probe", model=target.model):
            logits = target(probe.to(target.device, target.dtype, copy=True).requires_grad_())
        if not logits.requires_grad:
            raise ValueError(
                f"{needy[0]} needs input gradients, and the model gives none. "
                "square and averaged_square need only its logits."
            )


def _has_mean_field(target: Target, probe: torch.Tensor) -> bool:
    with token_mode(target.model, "off"):
        return not target.random or not Target(target.model, target.batch_size, probe).random


def _fingerprint(target: Target, probe: torch.Tensor) -> str:
    """Tells models apart by their weights, token settings and answers, which show any other."""
    with seeded("probe", model=target.model):
        answers = target(probe.to(target.device, target.dtype)).round(decimals=2) + 0
    layers = entangled_layers(target.model)
    tokens = [(repr(m.sampler.settings), m.sampler.mode, m.term_scale) for m in layers]
    return digest(target.model.state_dict(), tokens, answers)


def _add_warnings(results: dict[str, Result], names: list[str], target: Target) -> None:
    for name, result in results.items():
        attack = ATTACKS[name]
        if target.random and attack.misleads:
            result.warnings.append(
                f"{attack.label} {attack.misleads}, so it overstates the accuracy of a random "
                "model. Compare `adaptive`."
            )
        if name == "autoattack" and target.classes < TARGETED_DLR_CLASSES:
            result.warnings.append("AutoAttack ran without targeted APGD, which needs 4 classes.")
        owner = results["adaptive"] if name in AUDIT and "adaptive" in results else result
        owner.checks += query_check(name, results)
    for result in results.values():
        failed = (check for check in result.checks if not check["passed"])
        result.warnings += [f"Sanity check failed: {c['check']} ({c['detail']})." for c in failed]
    for name in names:
        for message in results[name].warnings:
            warnings.warn(message, EvaluationWarning, stacklevel=3)
