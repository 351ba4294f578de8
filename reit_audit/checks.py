"""The detectors that refuse a model or images which would give a wrong number, with the cause."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reit_audit.abstaining import HOW_TO_ABSTAIN
from reit_audit.attacks.attack import Attack
from reit_audit.attacks.ball import Ball
from reit_audit.callables import DEPTH, held_by
from reit_audit.examination import PROBE_IMAGES, PROBE_PASSES
from reit_audit.images import Chunk, Images, check_bound
from reit_audit.reit import without_tokens
from reit_audit.results import Cause, Doubt
from reit_audit.target import Target
from reit_support.classifiers import MASKED
from reit_support.gradients import has_gradient
from reit_support.seeds import Stream, is_generator, seeded

MOST_CHANNELS = 4
LARGEST_TRIAL = 1024  # images
MIXING_IMAGES, MIXING_PASSES = 8, 8
# How far other images of the batch move an image's logits, as a share of the logits' spread.
SLIGHT_MIXING, STRONG_MIXING = 1e-3, 0.05
_PERMUTE = "Give images.permute(0, 3, 1, 2), and permute back inside the model if it needs that."
LONG_TRIAL = 128  # passes. A published detector waits for 50 similar queries.
LAST_ITEMS = 32  # of a long container, which is where it grows
_TORCHS_OWN = vars(nn.Module()).keys()


@contextmanager
def explaining_failures(model: nn.Module, sample: Tensor) -> Iterator[None]:
    """Name the likely cause if the model's first passes fail with an error of torch's."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        failure = f"The model failed on the images ({str(error).strip().partition(chr(10))[0]})."
        if _seems_channels_last(sample):
            raise ValueError(f"{failure} {_layout_of(sample)} {_PERMUTE}") from error
        if _is_exported(model):
            raise ValueError(
                f"{failure} It comes from torch.export, and must take any number of images up to "
                "batch_size. Export it with dynamic_shapes=({0: torch.export.Dim('images')},)."
            ) from error
        if held := _tensors_of_a_named_size(model, str(error)):
            raise ValueError(
                f"{failure} If `{held[0]}` is state from an earlier call, reset it in each call."
            ) from error
        raise


def _tensors_of_a_named_size(model: nn.Module, message: str) -> list[str]:
    """The attributes that may hold something for each image of another batch."""
    sizes, weights = set(re.findall(r"\d+", message)), dict(model.named_parameters())
    return [
        name
        for name, values in _attributes(model).items()
        if name not in weights
        and any(isinstance(v, Tensor) and v.ndim > 1 and str(len(v)) in sizes for v in values)
    ]


@torch.no_grad()
def try_batch_sizes(target: Target, sample: Tensor) -> None:
    """An exported model may take some batch sizes only, and attacks use every size."""
    if _is_exported(target):
        for size in (2, min(target.batch_size, LARGEST_TRIAL)):
            with seeded("probe", model=target):
                target(sample[:1].repeat(size, 1, 1, 1))


def _is_exported(model: nn.Module) -> bool:
    return any("range_constraints" in vars(module) for module in model.modules())


def check_helpers(target: Target, sample: Tensor) -> None:
    """The surrogates and the stand-in must fit the model, and give input gradients."""
    x = sample[:PROBE_IMAGES]
    for other in target.surrogates:
        assert isinstance(other, Target)
        require_same_classes(target, other)
        if other.device != target.device:
            raise ValueError(f"A surrogate must be on {target.device}, and not {other.device}.")
        if not has_gradient(other, x):
            raise ValueError("A surrogate must give input gradients, and this one gives none.")
    if target.stand_in is not None:
        try:
            usable = target(x.clone().requires_grad_()).requires_grad
        except RuntimeError as error:
            raise ValueError(f"The stand-in cannot take the images: {error}") from error
        if not usable:
            raise ValueError("The stand-in must give input gradients, and it gives none.")


def require_same_classes(target: Target, other: Target) -> None:
    if target.classes != other.classes:
        may_abstain = target.classes == other.classes + 1 and target.abstain is None
        raise ValueError(
            f"The model has {target.classes} classes, and its baseline or surrogate "
            f"{other.classes}.{f' {HOW_TO_ABSTAIN}' * may_abstain}"
        )


def check_layout(sample: Tensor, attacks: Sequence[Attack]) -> None:
    """Our query attacks change pixels and squares. A gradient attack works in any layout."""
    for attack in attacks if _seems_channels_last(sample) else ():
        queries = attack.sees == "logits" or "n_queries" in attack.defaults or attack.parts
        if queries and (attack.stock or not attack.is_own):
            raise ValueError(f"{_layout_of(sample)} {attack.label} needs (N, C, H, W). {_PERMUTE}")


def _seems_channels_last(images: Tensor) -> bool:
    _, first, second, last = images.shape
    return last <= MOST_CHANNELS < min(first, second)


def _layout_of(images: Tensor) -> str:
    return f"Images of shape {tuple(images.shape[1:])} seem to have their channels last."


@torch.no_grad()
def check_batch_independence(target: Target, sample: Tensor) -> list[Doubt]:
    """Refuse a model whose answer for an image depends strongly on the rest of its batch.

    The same images go through twice under one seed, beside themselves and beside noise. If the
    effect is slight, or no larger than the model's own noise, the warning is returned.
    """
    size = len(target.padded(sample[:1])) if target.batch_size == 1 else target.batch_size
    x = sample[: min(size, MIXING_IMAGES) // 2]
    if len(x) == 0:
        return []
    with seeded("neighbours"):
        noise = torch.rand_like(x)

    def answers(neighbours: Tensor, seeds: Sequence[int]) -> Tensor:
        logits = []
        for seed in seeds:
            with seeded("mixing", seed, model=target.model):
                logits.append(target.exact_pass(torch.cat([x, neighbours]))[: len(x)].double())
        stacked = torch.stack(logits)
        return stacked.where(stacked > MASKED, 0)

    if torch.equal(answers(x, [0]), answers(noise, [0])):
        return []
    # Repeats under one seed show the noise that no seed controls, which is no sign of mixing.
    seeds = [0] * (MIXING_PASSES if target.random else 1)
    usual, other = answers(x, seeds), answers(noise, seeds)
    change = (usual.mean(0) - other.mean(0)).norm()
    spread = (usual[0] - usual[0].mean(1, keepdim=True)).norm()
    unseeded = max(_deviation(usual), _deviation(other))
    if not change > SLIGHT_MIXING * spread + 3 * unseeded:
        return []
    cause = (
        "The model's answer for an image depends on the other images of its batch, as with batch "
        "statistics at inference"
    )
    if change > STRONG_MIXING * spread + 3 * _deviation(answers(x, range(len(seeds)))):
        raise ValueError(
            f"{cause}. Attacks regroup the images, so no accuracy would hold. Give the model fixed "
            "statistics (call eval() on its BatchNorm layers), or wrap it so that it sees one "
            "image at a time."
        )
    text = f"{cause}. The effect is small, but the accuracy may change with batch_size."
    return [Doubt(Cause.OTHER, text)]


def _deviation(answers: Tensor) -> float:
    return float(answers.std(0, correction=0).norm())


def check_all_images(source: Images, target: Target, ball: Ball, attacks: Sequence[Attack]) -> None:
    """Check ε against the images' size, every label, and images that were attacked elsewhere."""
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
                f"{target.classes} classes, but they include {y.min() if y.min() < 0 else y.max()}."
            )
        for attack in made_elsewhere:
            check_bound(attack, attack.images[start : start + len(x)], Chunk(start, x, y), ball)


# Models that keep state between calls, such as a detector of repeated queries. An evaluation shows
# a model each image many times, so it would be scored on what we had asked it before. A model that
# only counts or logs its calls is fine.


@contextmanager
def requiring_no_state(target: Target, sample: Tensor) -> Iterator[None]:
    """The same images under the same seed must get the same answer, before and after the block.

    It comes before any pass of another size, which would crash a state of the batch's shape.
    """
    # Unseeded, because the model must never have seen these images. No result depends on them.
    unseen = np.random.default_rng().random(sample[:1].shape)
    x = (sample[:1] + torch.from_numpy(unseen).to(sample)) / 2
    values = [value for held in _attributes(target.model).values() for value in held]
    generators = [value for value in values if is_generator(value.__class__)]

    @torch.no_grad()
    def answer() -> Tensor:
        with seeded("state", model=target, also=generators), without_tokens(target):
            return target(x)

    def repeats(expected: Tensor, passes: int) -> Iterator[bool]:
        return (_agree(answer(), expected) for _ in range(passes))

    first, before = answer(), _memory(target.model)
    second, after = answer(), _memory(target.model)
    steady = _agree(first, second)
    changed = [name for name in after if before.get(name) != after[name]]
    if changed and not (steady and all(repeats(first, LONG_TRIAL))):
        raise _keeps_state(f"its answer to the same images changes with `{changed[0]}`")
    if not steady and all(repeats(second, PROBE_PASSES)):  # or it is noise that no seed controls
        raise _keeps_state("it answers a repeated query otherwise than the first")
    yield
    if steady and not any(repeats(first, PROBE_PASSES)):
        raise _keeps_state("it no longer gives the answers that it gave before the attacks")


def _keeps_state(evidence: str) -> ValueError:
    return ValueError(
        f"The model keeps state between calls: {evidence}. Attacks and scoring repeat their "
        "queries, so no accuracy would hold. Evaluate it without that state, or reset the state "
        "in each call."
    )


def _agree(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)


def _attributes(model: nn.Module) -> dict[str, list[Any]]:
    """Each weight, buffer and attribute of the model, with all the values that it holds."""
    named: dict[str, Any] = dict((*model.named_parameters(), *model.named_buffers()))
    for path, module in model.named_modules():
        own = vars(module).keys() - _TORCHS_OWN
        named |= {f"{path}.{name}".lstrip("."): vars(module)[name] for name in sorted(own)}
    return {name: list(_values_in(value, DEPTH)) for name, value in named.items()}


def _values_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray | Number | str) or is_generator(value.__class__):
        yield from () if isinstance(value, Stream) else [value]
    elif depth > 0 and not isinstance(value, nn.Module):
        held = held_by(value)
        yield len(held)
        for item in held[-LAST_ITEMS:]:
            yield from _values_in(item, depth - 1)


def _memory(model: nn.Module) -> dict[str, list[str]]:
    return {name: list(map(_summary, held)) for name, held in _attributes(model).items()}


def _summary(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        with suppress(RuntimeError, TypeError):  # a quantized tensor has no sum, for one
            return f"{value.shape} {value.sum().item()}"
    return str(value) if isinstance(value, Number | str) else ""
