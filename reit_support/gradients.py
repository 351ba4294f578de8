"""Test a model for masked gradients.

Rounding, JPEG, `detach`, NaN and saturation all leave a gradient attack with nothing to follow,
and the accuracy that it then reports is too high (Athalye et al., ICML 2018). Both `evaluate` and
`train` ask here.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reit_support.classifiers import classify
from reit_support.modes import frozen
from reit_support.seeds import seeded

Logits = Callable[[Tensor], Tensor]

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


def examine_gradient(
    logits: Logits, model: nn.Module, x: Tensor, eps: float, random: bool
) -> Finding:
    """Examine the gradient of the lead of the first class over the second, for pixels ± `eps`."""
    with seeded("gradient", model=model):
        with torch.no_grad():
            pairs = logits(x).topk(2).indices
        try:
            gradient = _gradient(logits, x, pairs).flatten(1)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:  # the same call worked without a gradient
            return Finding("absent", f"is absent ({str(error).splitlines()[0].rstrip('.')})")
        if broken := int((~gradient.isfinite().all(1)).sum()):
            return Finding("not finite", f"is not finite on {broken} of {len(x)} images")
        flat = (gradient == 0).all(1)
        for _ in range(3 if random else 0):  # a draw may be flat where the mean is not
            flat &= (_gradient(logits, x, pairs) == 0).flatten(1).all(1)
        if flat.any():
            return Finding("zero", f"is zero on {int(flat.sum())} of {len(x)} images")
        step = min(max(eps / 2, SMALLEST_STEP), LARGEST_STEP)
        cosine = _cosine(logits, model, x[:COMPARED_IMAGES], pairs[:COMPARED_IMAGES], step, random)
    if cosine is None:
        return Finding("doubtful", "could not be compared with a finite difference")
    if cosine < MISLEADING:
        detail = f"points away from a finite difference (cosine {cosine:.2f})"
        return Finding("misleading", detail)
    word = "sound" if cosine >= SOUND else "doubtful"
    return Finding(word, f"has a cosine of {cosine:.2f} with a finite difference")


def has_gradient(model: nn.Module, x: Tensor) -> bool:
    x = x.detach().clone().requires_grad_()
    try:
        with seeded("gradient", model=model), torch.enable_grad():
            torch.autograd.grad(classify(model, x).sum(), x)
    except Exception:  # a fault that has another cause is raised again by the next pass
        return False
    return True


def needs_trainable_weights(model: nn.Module, x: Tensor) -> bool:
    """Whether freezing costs the model its input gradient, as if it recomputes a block for it."""
    with frozen(model):
        if has_gradient(model, x):
            return False
    with frozen(model, weights=False):
        return has_gradient(model, x)


@contextmanager
def attackable(model: nn.Module, x: Tensor) -> Iterator[None]:
    """`frozen`, as far as the model then still has its input gradient on the images `x`."""
    with ExitStack() as stack:
        stay_trainable = needs_trainable_weights(model, x)
        for weight in model.parameters() if stay_trainable else ():
            stack.callback(partial(setattr, weight, "grad", weight.grad))  # CW and FAB leave some
            weight.grad = None
        stack.enter_context(frozen(model, weights=not stay_trainable))
        yield


def _lead(logits: Logits, x: Tensor, pairs: Tensor) -> Tensor:
    first, second = logits(x).gather(1, pairs).T
    return first - second


def _gradient(logits: Logits, x: Tensor, pairs: Tensor) -> Tensor:
    x = x.clone().requires_grad_()
    return torch.autograd.grad(_lead(logits, x, pairs).sum(), x)[0]


def _cosine(
    logits: Logits, model: nn.Module, x: Tensor, pairs: Tensor, step: float, random: bool
) -> float | None:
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
        for point in (up, down, up) if random else (up, down):
            with seeded("direction", number, model=model), torch.no_grad():
                leads.append(_lead(logits, point, pairs))
        if number == 0 or random:
            with seeded("direction", number, model=model):
                gradient = _gradient(logits, x, pairs).nan_to_num(0, 0, 0)
        forecasts.append((gradient * (up - down)).flatten(1).sum(1))
        changes.append(leads[0] - leads[1])
        repeats.append(leads[0] - leads[2] if random else torch.zeros_like(leads[0]))

    forecast, change, repeat = (torch.stack(v).double() for v in (forecasts, changes, repeats))
    # Each image counts alike, whatever the size of its logits.
    forecast_size, change_size = (v.norm(dim=0) + 1e-300 for v in (forecast, change))
    forecast, change, repeat = forecast / forecast_size, change / change_size, repeat / change_size
    total, noise = float(change.square().sum()), float(repeat.square().sum())
    if total <= 2 * noise:
        return None
    agreement = float((forecast * change).sum())
    return min(agreement / math.sqrt(len(x) * (total - noise)), 1.0)
