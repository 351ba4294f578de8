"""APGD (Croce and Hein, ICML 2020), with a loop that never waits for the device.

It climbs any objective, so a mean over draws can set the gradient, the step size and the best
point alike. Tests hold it to torchattacks' APGD under both norms.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from reit_audit.attacks.ball import Ball, per_image

MOMENTUM = 0.25
RISING_SHARE = 0.75  # the step is halved unless more of the steps than this raised the loss


class Reading(NamedTuple):
    """What the objective says about each image at one point."""

    loss: Tensor
    gradient: Tensor
    margin: Tensor


class Found(NamedTuple):
    """The point of highest loss need not be misclassified when another iterate is."""

    highest_loss: Tensor
    least_margin: Tensor


def apgd(objective: Callable[[Tensor], Reading], x: Tensor, ball: Ball, steps: int) -> Found:
    point = previous = best = closest = ball.random_point(x)
    best_loss, gradient, least_margin = objective(point)
    best_gradient = gradient
    step_size = torch.full_like(best_loss, 2 * ball.eps)
    halved = torch.ones_like(best_loss, dtype=torch.bool)
    last_loss = torch.zeros_like(best_loss)  # the reference, too, holds its first step against 0

    for number, length in enumerate(_stretches(steps)):
        rises, best_loss_before = torch.zeros_like(best_loss), best_loss
        for step in range(length):
            momentum = MOMENTUM if number or step else 0.0
            ahead = ball.project(point + per_image(step_size) * ball.steepest(gradient), x)
            ahead = point + (ahead - point) * (1 - momentum) + (point - previous) * momentum
            previous, point = point, ball.project(ahead, x)

            loss, gradient, margin = objective(point)
            rises += loss > last_loss
            last_loss = loss
            higher = per_image(loss > best_loss)
            best = torch.where(higher, point, best)
            best_gradient = torch.where(higher, gradient, best_gradient)
            best_loss = best_loss.maximum(loss)
            closest = torch.where(per_image(margin < least_margin), point, closest)
            least_margin = least_margin.minimum(margin)

        # An image whose loss swings or has stalled goes back to its best point, with half the step.
        stalled = ~halved & (best_loss <= best_loss_before)
        halved = (rises <= RISING_SHARE * length) | stalled
        step_size = torch.where(halved, step_size / 2, step_size)
        point = torch.where(per_image(halved), best, point)
        gradient = torch.where(per_image(halved), best_gradient, gradient)
    return Found(best, closest)


def check_lengths(steps: int) -> list[int]:
    """The steps between two checks: 22% of them at first, then 3% fewer each time, down to 6%."""
    return [max(int(share * steps), 1) for share in (0.22, 0.03, 0.06)]


def _stretches(steps: int) -> list[int]:
    length, decrease, shortest = check_lengths(steps)
    lengths: list[int] = []
    while (left := steps - sum(lengths)) > 0:
        lengths.append(min(length, left))
        length = max(length - decrease, shortest)
    return lengths
