"""DeepFool and CW: stock attacks that look for the smallest change, and so have no bound."""

from typing import Any

import torchattacks
from torch import Tensor

from reit_audit.attacks.attack import UNBROKEN, Attack, Passes, Values, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.stock import STOPS_BY_LUCK, as_published, call_quietly
from reit_audit.target import Target, margin

CW_WEIGHTS = (0.1, 1.0, 10.0, 100.0, 1000.0)
INSIDE = 1 / 512  # a pixel at exactly 0 or 1 is at infinity in CW's variables, and cannot move


class _MarginCW(torchattacks.CW):
    def f(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """torchattacks' own loss is wrong where the top logits are negative."""
        return margin(outputs, labels).clamp(min=-self.kappa)


def cw(
    target: Target, x: Tensor, y: Tensor, ball: Ball, c: float | None, **arguments: Any
) -> Tensor:
    """With a weight `c`, as published. Without, the images that are left get ever larger ones."""
    if c is not None:
        return as_published("CW", target, x, y, ball, c=c, **arguments)
    found, (rows,) = x.clone(), (target.score(x, y, 1)[0] > 0).nonzero(as_tuple=True)
    for weight in CW_WEIGHTS:
        if len(rows) == 0:
            break
        start = x[rows].clamp(INSIDE, 1 - INSIDE)
        images = call_quietly(_MarginCW(target, c=weight, **arguments), start, y[rows])
        moved = (images != start).flatten(1).any(1)  # it hands back the start if it fails
        found[rows[moved]], rows = images[moved], rows[~moved]
    return found


def _deepfool_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=min(settings["steps"], 5) * classes * UNBROKEN)


def _cw_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=settings["steps"] * (UNBROKEN if settings["c"] else 1))


register(
    "deepfool",
    Attack(
        "DeepFool",
        {"steps": 50, "overshoot": 0.02},
        stock="DeepFool",
        bounded=False,
        misleads=STOPS_BY_LUCK,
        needs=("gradient",),
        passes=_deepfool_passes,
        call_size=1,
    ),
)
register(
    "cw",
    Attack(
        "CW-L2",
        {"c": None, "kappa": 0.0, "steps": 1000, "lr": 0.01},
        stock="CW",
        bounded=False,
        misleads="stops when noise raises its loss, and keeps the smallest lucky miss",
        needs=("gradient",),
        passes=_cw_passes,
        perform=cw,
    ),
)
