"""How long attacks will take. `audit`, `reit check` and `--dry-run` all ask `Pace`.

Each attack in attacks/table.py says how many passes through the model it expects to need. `Pace`
times those passes on the model, and multiplies.
"""

import time
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from reit_audit.attacks.attack import Attack
from reit_audit.attacks.table import ATTACKS
from reit_audit.gradients import has_gradient
from reit_audit.reit import Pass, search_pass
from reit_audit.sanity import SANITY_IMAGES
from reit_audit.target import Target
from reit_support.devices import repeatable, synchronize, true_float32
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

    def __init__(
        self,
        model: nn.Module,
        batch: Tensor,
        *,
        compile: bool = False,
        stand_in: nn.Module | None = None,
    ) -> None:
        self.models = nn.ModuleList([model] if stand_in is None else [model, stand_in])
        with frozen(self.models), seeded("pace", model=self.models):
            self.target = Target(model, len(batch), batch[:2], stand_in=stand_in)
        self.random = self.target.random
        self.batch = batch.to(self.target.device, self.target.dtype)
        self.search_pass = search_pass(model, len(batch), self.target.device, compile)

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

    def of_attacks(
        self,
        names: Collection[str],
        settings: Mapping[str, Mapping[str, Any]],
        images: int,
        draws: int,
        surrogates: bool = False,
        catalog: Mapping[str, Attack] = ATTACKS,
    ) -> dict[str, float]:
        """The seconds of each attack and each part of a worst case, with its scoring.

        `settings` is what `resolve_settings` gives for `names`.
        """
        target, expected = self.target, {}
        offered = {"mean field": target.has_mean_field, "surrogates": surrogates}
        for name, values in settings.items():
            attack = catalog[name]
            is_idle = name == "single_square" and name not in names and not self.random
            if is_idle or not all(offered.get(need, True) for need in attack.needs):
                continue
            if "gradient" in attack.needs and not self._has_gradient:
                continue
            met = images * (1 if name in names else attack.share)  # a part meets those still left
            if name == "eot_apgd" and "adaptive" in names:  # the sanity checks run it, shortened
                met += min(images, SANITY_IMAGES) / 2
            passes = attack.cost(values, target.classes, self.random)
            each = (draws if self.random else 1) * self.score
            if passes.forward:  # a pass that is not needed is not timed
                each += passes.forward * self.query
            if passes.gradient:
                each += passes.gradient * self.gradient
            expected[name] = met * each
        return expected

    @cached_property
    def _has_gradient(self) -> bool:
        with frozen(self.models), seeded("pace", model=self.models), torch.enable_grad():
            return has_gradient(self.target, self.batch[:2])

    def _time(self, faster_pass: Pass | None, gradient: bool) -> float:
        target, x = self.target, self.batch.detach().requires_grad_(gradient)

        def job() -> None:
            with torch.set_grad_enabled(gradient), target.through(faster_pass):
                logits = target(x)
                if gradient:
                    torch.autograd.grad(logits.sum(), x)

        with (
            frozen(self.models),
            seeded("pace", model=self.models),
            true_float32(target.device),
            repeatable(self.batch[:2], target),
        ):
            return settled_seconds(target.device, job) / len(x)
