"""Test a model for masked gradients.

Rounding, JPEG, `detach`, NaN and saturation all leave a gradient attack with nothing to follow,
and the accuracy that it then reports is too high (Athalye et al., ICML 2018).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.target import Target
from reit_support.seeds import seeded

COMPARED_IMAGES, DIRECTIONS = 8, 16
# The smallest step crosses those of 8-bit rounding. Above the largest, plain curvature looks like
# masking: Wong's MNIST model has a cosine of 0.99 at 4/255, and under 0.9 at half its ε of 0.3.
SMALLEST_STEP, LARGEST_STEP = 2 / 255, 4 / 255
# Thresholds on the cosine between the gradient and a finite difference. On a linear model, an
# attack's effect shrinks about in proportion to it. They are strict, because a false alarm only
# costs one more attack.
SOUND, MISLEADING = 0.95, 0.85
FAULTS = ("absent", "not finite", "zero", "misleading")


class Finding(NamedTuple):
    word: str  # "sound", "doubtful", or one of FAULTS
    detail: str  # completes "The input gradient ..."


def examine_gradient(target: Target, x: Tensor, ball: Ball) -> Finding:
    """Examine the gradient of the lead of the model's first class over its second."""
    with seeded("gradient", model=target):
        with torch.no_grad():
            pairs = target.logits(x).topk(2).indices
        try:
            gradient = _gradient(target, x, pairs).flatten(1)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:  # the same call worked without a gradient
            return Finding("absent", f"is absent ({str(error).splitlines()[0].rstrip('.')})")
        if broken := int((~gradient.isfinite().all(1)).sum()):
            return Finding("not finite", f"is not finite on {broken} of {len(x)} images")
        flat = (gradient == 0).all(1)
        for _ in range(3 if target.random else 0):  # a draw may be flat where the mean is not
            flat &= (_gradient(target, x, pairs) == 0).flatten(1).all(1)
        if flat.any():
            return Finding("zero", f"is zero on {int(flat.sum())} of {len(x)} images")
        step = min(max(ball.per_pixel(x) / 2, SMALLEST_STEP), LARGEST_STEP)
        cosine = _cosine(target, x[:COMPARED_IMAGES], pairs[:COMPARED_IMAGES], step)
    if cosine is None:
        return Finding("doubtful", "could not be compared with a finite difference")
    if cosine < MISLEADING:
        detail = f"points away from a finite difference (cosine {cosine:.2f})"
        return Finding("misleading", detail)
    word = "sound" if cosine >= SOUND else "doubtful"
    return Finding(word, f"has a cosine of {cosine:.2f} with a finite difference")


def has_gradient(target: Target, x: Tensor) -> bool:
    x = x.detach().clone().requires_grad_()
    try:
        torch.autograd.grad(target(x).sum(), x)
    except (RuntimeError, TypeError):
        return False
    return True


def _lead(target: Target, x: Tensor, pairs: Tensor) -> Tensor:
    first, second = target.logits(x).gather(1, pairs).T
    return first - second


def _gradient(target: Target, x: Tensor, pairs: Tensor) -> Tensor:
    x = x.clone().requires_grad_()
    return torch.autograd.grad(_lead(target, x, pairs).sum(), x)[0]


def _cosine(target: Target, x: Tensor, pairs: Tensor, step: float) -> float | None:
    """The cosine between the changes that the gradient predicts and those that the model shows.

    All passes along one random direction use the same seed, so that the model's noise cancels.
    Noise that no seed controls is measured by a repeated pass, and subtracted. The result is None
    if that noise swamps the changes.
    """
    forecasts, changes, repeats = [], [], []
    for number in range(DIRECTIONS):
        direction = step * (2 * torch.randint_like(x, 2) - 1)
        up, down = (x + direction).clamp(0, 1), (x - direction).clamp(0, 1)
        leads = []
        for point in (up, down, up) if target.random else (up, down):
            with seeded("direction", number, model=target), torch.no_grad():
                leads.append(_lead(target, point, pairs))
        if number == 0 or target.random:
            with seeded("direction", number, model=target):
                gradient = _gradient(target, x, pairs).nan_to_num(0, 0, 0)
        forecasts.append((gradient * (up - down)).flatten(1).sum(1))
        changes.append(leads[0] - leads[1])
        repeats.append(leads[0] - leads[2] if target.random else torch.zeros_like(leads[0]))

    forecast, change, repeat = (torch.stack(v).double() for v in (forecasts, changes, repeats))
    # Each image counts alike, whatever the size of its logits.
    forecast_size, change_size = (v.norm(dim=0) + 1e-300 for v in (forecast, change))
    forecast, change, repeat = forecast / forecast_size, change / change_size, repeat / change_size
    total, noise = float(change.square().sum()), float(repeat.square().sum())
    if total <= 2 * noise:
        return None
    agreement = float((forecast * change).sum())
    return min(agreement / math.sqrt(len(x) * (total - noise)), 1.0)
