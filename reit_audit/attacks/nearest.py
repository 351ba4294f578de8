"""Two searches that come at the clean image from outside the ball, for attacks under L2.

There APGD can stall far from a wrong image that lies within ε. A model that was trained under L∞
may ignore each pixel until it has moved some way, so that the gradient near the clean image does
not show which pixels to move.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from pyautoattack.fab_pt import FABAttack_PT
from torch import Tensor

from reit_audit.attacks.apgd import NOISY_TARGETS, mean_over_draws, nearest_rival, targeted_lead
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.turns import Search
from reit_audit.reit import mean_field_of
from reit_audit.target import Target

NOISY_DRAWS = 5  # in each step, where there is no mean field
SHRINKING_SHARE = 0.6  # of the steps. The rest settle at ε.

# From images, labels, the rank of a wrong class and the draws of a step, to attacked images.
Towards = Callable[[Tensor, Tensor, int, int], list[Tensor]]


def shrinking_ball(target: Target, ball: Ball, steps: int, targets: int) -> list[Search]:
    """PGD from a random image, in a ball that holds every image at first and shrinks to ε."""

    def towards(x: Tensor, y: Tensor, rank: int, draws: int) -> list[Tensor]:
        loss = partial(targeted_lead, wanted=nearest_rival(target, x, y, rank, draws))
        point, widest = torch.rand_like(x), max(math.sqrt(x[0].numel()), ball.eps)
        for step in range(steps):
            done = (step + 1) / steps
            radius = ball.eps * (widest / ball.eps) ** max(1 - done / SHRINKING_SHARE, 0)
            gradient = mean_over_draws(target, y, loss, draws, point).gradient
            blocked = torch.where(gradient > 0, point == 1, point == 0)
            stride = radius * (1 + math.cos(math.pi * step / steps)) / 2
            ahead = point + stride * ball.steepest(gradient.masked_fill(blocked, 0))
            point = Ball(radius, ball.norm).project(ahead.clamp(0, 1), x)
        return [point]

    return _towards_each_rival(("shrinking ball", steps), towards, target, targets)


def fab(target: Target, ball: Ball, steps: int, targets: int) -> list[Search]:
    """Targeted FAB (Croce and Hein, ICML 2020), which slides along the decision boundary."""

    def towards(x: Tensor, y: Tensor, rank: int, draws: int) -> list[Tensor]:
        def mean_logits(images: Tensor) -> Tensor:
            return torch.stack([target.logits(images) for _ in range(draws)]).mean(0)

        attack = FABAttack_PT(mean_logits, ball.norm, n_iter=steps, device=x.device)
        attack.target_class = rank + 2  # it counts from 1, and the true class is first
        change = (attack.attack_single_run(x, y, is_targeted=True) - x.float()).to(x)
        change = change.nan_to_num(0, 0, 0)
        # A random model is still right on half of its draws at the boundary, so go on to ε.
        return [ball.project(x + change, x), ball.farthest(x, change)]

    return _towards_each_rival(("FAB", steps), towards, target, targets)


def _towards_each_rival(
    key: tuple[str, int], towards: Towards, target: Target, targets: int
) -> list[Search]:
    """One search for each of the nearest wrong classes, on the mean field if there is one."""
    is_noisy = not target.found.has_mean_field
    steady = mean_field_of(target.model) if target.random and not is_noisy else nullcontext

    def find(rank: int, x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        with steady():
            return towards(x, y, rank, NOISY_DRAWS if is_noisy else 1)

    count = min(targets, target.classes - 1, NOISY_TARGETS if is_noisy else targets)
    return [Search((*key, rank), partial(find, rank)) for rank in range(count)]
