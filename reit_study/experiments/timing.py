"""Clocks that wait for the device, and the time that a model takes for each kind of pass."""

import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from reit_audit.attacks.attack import Attack
from reit_core.acceleration.fast_pass import FastPass
from reit_support.classifiers import classify
from reit_support.devices import repeatable, synchronize, true_float32
from reit_support.modes import frozen

Job = Callable[[], Any]
TIMED_SECONDS = 0.05  # a quick job is repeated for about this long
VALIDATION_STEPS = 10


def now(device: torch.device) -> float:
    synchronize(device)
    return time.perf_counter()


def seconds(device: torch.device, job: Job, times: int = 1) -> float:
    """The mean over consecutive runs. The device is awaited only before and after them all."""
    start = now(device)
    for _ in range(times):
        job()
    return (now(device) - start) / times


def settled_seconds(device: torch.device, job: Job) -> float:
    """The time of `job` once it has compiled and warmed up."""
    job()
    once = seconds(device, job)
    times = min(int(TIMED_SECONDS / once), 50)
    return seconds(device, job, times) if times > 1 else once


class PassTimes:
    """Seconds per image for each pass that `evaluate` makes, timed when first asked for."""

    def __init__(self, model: nn.Module, images: Tensor, compile: bool) -> None:
        self.model, self.images = model, images
        self.eager: Callable[[Tensor], Tensor] = partial(classify, model)
        self.exact = FastPass(model) if compile else self.eager

    @cached_property
    def score(self) -> float:
        return self._time(self.eager, gradient=False)

    @cached_property
    def logits(self) -> float:
        return self._time(self.exact, gradient=False)

    @cached_property
    def gradient(self) -> float:
        return self._time(self.exact, gradient=True)

    @cached_property
    def validation(self) -> float:
        """An image's PGD-10 after an epoch, and its two scores."""
        return VALIDATION_STEPS * self._time(self.eager, gradient=True) + 2 * self.score

    def attack(
        self, attack: Attack, settings: dict[str, Any], classes: int, random: bool, draws: int
    ) -> float:
        """An image's attack, as the attack itself prices it, and its score."""
        passes = attack.cost(settings, classes=classes, random=random)
        total = (draws if random else 1) * self.score
        if passes.forward:
            total += passes.forward * self.logits
        if passes.gradient:
            total += passes.gradient * self.gradient
        return total

    def _time(self, run: Callable[[Tensor], Tensor], gradient: bool) -> float:
        device = self.images.device
        x = self.images.detach().requires_grad_(gradient)

        def job() -> None:
            logits = run(x)
            if gradient:
                torch.autograd.grad(logits.sum(), x)

        with frozen(self.model), true_float32(device), repeatable(self.model, self.images[:2]):
            return settled_seconds(device, job) / len(x)
