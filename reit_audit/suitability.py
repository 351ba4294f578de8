"""Refuse a model or images on which an attack would give a wrong number, before any attack runs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import Attack
from reit_audit.images import Chunk, Images
from reit_audit.images import check_bound as check_bound
from reit_audit.target import Target
from reit_core.runtime.classifiers import MASKED
from reit_core.runtime.seeds import seeded

MOST_CHANNELS = 4
LARGEST_TRIAL = 1024  # images
MIXING_IMAGES, MIXING_PASSES = 8, 8
# How far other images of the batch move an image's logits, as a share of the logits' spread.
SLIGHT_MIXING, STRONG_MIXING = 1e-3, 0.05
_PERMUTE = "Give images.permute(0, 3, 1, 2), and permute back inside the model if it needs that."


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
        raise


@torch.no_grad()
def try_batch_sizes(target: Target, sample: Tensor) -> None:
    """An exported model may take some batch sizes only, and attacks use every size."""
    if _is_exported(target):
        for size in (2, min(target.batch_size, LARGEST_TRIAL)):
            with seeded("probe", model=target):
                target(sample[:1].repeat(size, 1, 1, 1))


def _is_exported(model: nn.Module) -> bool:
    return any("range_constraints" in vars(module) for module in model.modules())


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
def check_batch_independence(target: Target, sample: Tensor) -> list[str]:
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
    return [f"{cause}. The effect is small, but the accuracy may change with batch_size."]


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
                f"{target.classes} logits, but they include {y.min() if y.min() < 0 else y.max()}."
            )
        for attack in made_elsewhere:
            check_bound(attack, attack.images[start : start + len(x)], Chunk(start, x, y), ball)
