"""How long an audit will take, from the attacks' expected passes and the time of one pass."""

import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reit_audit.attacks.catalog import resolve_settings
from reit_audit.attacks.table import ATTACKS
from reit_audit.session import FULL_BATCHES
from reit_audit.target import Target
from reit_support.devices import synchronize
from reit_support.modes import frozen
from reit_support.progress import notice
from reit_support.seeds import seeded

PASSES_IN_A_GRADIENT = 3
TIMED_PASSES = 3


class Pace(NamedTuple):
    """What decides the time of an attack on a model."""

    seconds: float  # of one forward pass, for each image
    classes: int
    random: bool
    has_mean_field: bool


@torch.no_grad()
def pace_of(model: nn.Module, batch: Tensor) -> Pace:
    with frozen(model), seeded("pace", model=model):
        target = Target(model, len(batch), batch[:2])
        batch, times = batch.to(target.device, target.dtype), []
        for _ in range(TIMED_PASSES):
            start = time.perf_counter()
            target(batch)
            synchronize(target.device)
            times.append(time.perf_counter() - start)
    return Pace(min(times) / len(batch), target.classes, target.random, target.has_mean_field)


def announce(
    paces: Collection[Pace],
    stages: Collection[Mapping[str, Any]],
    images: int,
    batch_size: int,
    draws: int,
    saves: bool,
) -> None:
    """Tell the user the expected time. `stages` are the arguments of `evaluate` for each model."""
    seconds = [
        pace.seconds * passes
        for pace in paces
        for stage in stages
        for passes in _passes(stage, pace, draws)
    ]
    message = f"Auditing {images:,} images should take {_about(images * sum(seconds))}."
    if saves:
        longest = _about(min(images, FULL_BATCHES * batch_size) * max(seconds))
        message += (
            " What is already saved is not done again. The longest stretch without saving should "
            f"be {longest}, and a smaller batch size shortens it."
        )
    notice(message)


def _passes(stage: Mapping[str, Any], pace: Pace, draws: int) -> Iterator[float]:
    """For each attack of a stage, its forward passes on one image, with selection and scoring."""
    for name, settings in resolve_settings(stage["attacks"], stage["settings"]).items():
        attack = ATTACKS[name]
        if "mean field" in attack.needs and not pace.has_mean_field:
            continue
        cost = attack.cost(settings, pace.classes, pace.random)
        passes = cost.forward + PASSES_IN_A_GRADIENT * cost.gradient + 2 * draws * pace.random
        if name not in stage["attacks"]:  # a part of a worst case meets only the images left
            passes *= attack.share
        yield passes
        if name == "eot_apgd":  # the sanity checks run it again, on the images that it leaves
            yield passes / 2


def _about(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    if seconds < 2 * 3600:
        return f"about {max(round(seconds / 60), 2)} minutes"
    return f"about {seconds / 3600:.1f} hours"
