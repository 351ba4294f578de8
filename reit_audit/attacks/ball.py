"""Where an attacker may move: within ε of each image, in L∞ or L2, and within [0, 1]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

ROUNDING = 1e-6  # what float32 may add to a perturbation of exactly ε
STRETCHES = 10


def per_image(values: Tensor) -> Tensor:
    """One value for each image, shaped to multiply or choose between images."""
    return values.view(-1, 1, 1, 1)


@dataclass(frozen=True)
class Ball:
    eps: float
    norm: str = "Linf"

    def size(self, change: Tensor) -> Tensor:
        """The norm of each image's change."""
        order = torch.inf if self.norm == "Linf" else 2
        return torch.linalg.vector_norm(change.flatten(1), order, dim=1)

    def holds(self, change: Tensor) -> Tensor:
        slack = ROUNDING if self.norm == "Linf" else ROUNDING + 1e-4 * self.eps
        return self.size(change) <= self.eps + slack

    def per_pixel(self, x: Tensor) -> float:
        """How far all pixels may move at once."""
        return self.eps if self.norm == "Linf" else self.eps / math.sqrt(x[0].numel())

    def project(self, points: Tensor, x: Tensor) -> Tensor:
        if self.norm == "Linf":
            return points.clamp(x - self.eps, x + self.eps).clamp(0, 1)
        change = points - x
        shrink = (self.eps / _not_zero(self.size(change))).clamp(max=1)
        return (x + change * per_image(shrink)).clamp(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of size 1 that gains most along `gradient`."""
        if self.norm == "Linf":
            return gradient.sign()
        # The squares of a saturated model's gradient would underflow.
        scaled = gradient / per_image(_not_zero(gradient.abs().amax((1, 2, 3))))
        return scaled / per_image(_not_zero(self.size(scaled)))

    def farthest(self, x: Tensor, gradient: Tensor) -> Tensor:
        """The allowed point that gains most along `gradient`."""
        step = self.eps * self.steepest(gradient)
        if self.norm == "L2":
            for _ in range(STRETCHES):  # what clipping takes from some pixels goes to the others
                reached = self.size((x + step).clamp(0, 1) - x)
                step = step * per_image((self.eps / _not_zero(reached)).clamp(max=2))
        return self.project((x + step).clamp(0, 1), x)

    def random_point(self, x: Tensor) -> Tensor:
        """A start at distance ε, in a random direction."""
        direction = 2 * torch.rand_like(x) - 1 if self.norm == "Linf" else torch.randn_like(x)
        return (x + self.eps * direction / per_image(self.size(direction))).clamp(0, 1)


def _not_zero(divisor: Tensor) -> Tensor:
    return divisor.clamp(min=torch.finfo(divisor.dtype).tiny)
