"""How long attacks will take. `audit`, `reit check` and `--dry-run` all ask `Pace`.

attacks/plan.py says how many passes through the model it expects to need. `Pace` times those passes
on the model, and multiplies.
"""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from reit_audit.attacks.plan import Task, expected_passes, plans_for
from reit_audit.examination import look
from reit_audit.reit import Pass, search_pass
from reit_audit.sanity import SANITY_IMAGES
from reit_audit.target import Target
from reit_support.devices import repeatable, synchronize, true_float32
from reit_support.gradients import attackable
from reit_support.modes import frozen
from reit_support.seeds import seeded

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


class Pace:
    """The seconds that one image of `batch` takes in each kind of pass, timed when first needed."""

    def __init__(self, target: Target, batch: Tensor, search_pass: Pass | None = None) -> None:
        self.target, self.search_pass = target, search_pass
        self.batch = batch.to(target.device, target.dtype)

    @classmethod
    def of(
        cls, model: nn.Module, batch: Tensor, compile: bool, surrogates: Sequence[Target] = ()
    ) -> Self:
        """For a model that has not been examined. Its gradient is taken to be sound."""
        with frozen(model):
            target = look(Target(model, len(batch), batch, surrogates=surrogates), batch)
        return cls(target, batch, search_pass(model, len(batch), target.device, compile))

    @cached_property
    def score(self) -> float:
        """A pass that scores an image, which is never compiled."""
        return self._time(None, gradient=False)

    @cached_property
    def query(self) -> float:
        return self._time(self.search_pass, gradient=False) if self.search_pass else self.score

    @cached_property
    def gradient(self) -> float:
        return self._time(self.search_pass, gradient=True)

    @cached_property
    def validation(self) -> float:
        """An image's PGD-10 after an epoch of training, and its two scores."""
        return VALIDATION_STEPS * self._time(None, gradient=True) + 2 * self.score

    def of_task(self, task: Task, images: int, draws: int) -> list[float]:
        """The seconds of each attack and of each turn of a worst case, with their scoring."""
        expected = [
            images * self._seconds(*passes)
            for plan in plans_for(task, self.target)
            for passes in expected_passes(plan, self.target, draws)
        ]
        if "adaptive" in task.names and self.target.found.has_gradient:
            # The sanity checks run the gradient attacks again, shortened.
            checks = task._replace(names=["eot_apgd"])
            expected += self.of_task(checks, min(images, SANITY_IMAGES) // 2, draws)
        return expected

    def _seconds(self, forward: float, gradient: float, scoring: float) -> float:
        """A kind of pass that is not needed is not timed."""
        queries, gradients = forward and forward * self.query, gradient and gradient * self.gradient
        return queries + gradients + scoring * self.score

    def _time(self, faster_pass: Pass | None, gradient: bool) -> float:
        target, x = self.target, self.batch.detach().requires_grad_(gradient)

        def job() -> None:
            with torch.set_grad_enabled(gradient), target.through(faster_pass):
                logits = target(x)
                if gradient:
                    torch.autograd.grad(logits.sum(), x)

        with (
            attackable(target.model, self.batch[:2]),
            seeded("pace", model=target),
            true_float32(target.device),
            repeatable(self.batch[:2], target),
        ):
            return settled_seconds(target.device, job) / len(x)
