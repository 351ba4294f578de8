"""The stock attacks that step along the gradient's sign: FGSM, MI-FGSM, PGD and EoT PGD."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_audit.attacks.attack import Attack, Passes, Values, register
from reit_audit.attacks.ball import Ball, per_image
from reit_audit.attacks.stock import as_published
from reit_audit.target import Target


def _perform(
    stock: str, target: Target, x: Tensor, y: Tensor, ball: Ball, **arguments: Any
) -> Tensor:
    if ball.norm == "Linf":
        return as_published(stock, target, x, y, ball, **arguments)
    arguments.pop("eps", None)
    arguments.setdefault("alpha", ball.eps)  # FGSM takes one whole step
    start = ball.random_point(x) if stock in ("PGD", "EOTPGD") else x
    return _ascend_in_l2(target, x, y, ball, start, **arguments)


def _ascend_in_l2(
    target: Target,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    point: Tensor,
    alpha: float,
    steps: int = 1,
    eot_iter: int = 1,
    decay: float = 0.0,
) -> Tensor:
    """torchattacks has these for L∞ only. Here the unit gradient takes the place of its sign."""
    heading = torch.zeros_like(x)
    for _ in range(steps):
        point, gradient = point.detach().requires_grad_(), torch.zeros_like(x)
        for _ in range(eot_iter):
            gradient += torch.autograd.grad(F.cross_entropy(target(point), y), point)[0]
        size = gradient.abs().mean((1, 2, 3)).clamp(min=torch.finfo(x.dtype).tiny)
        heading = decay * heading + gradient / per_image(size)
        point = ball.project(point.detach() + alpha * ball.steepest(heading), x)
    return point


def _passes(settings: Values, classes: int, random: bool) -> Passes:
    draws = settings.get("eot_iter", 1) if random else 1
    return Passes(gradient=settings.get("steps", 1) * draws)


def _sign_attack(label: str, stock: str, **defaults: Any) -> Attack:
    perform = partial(_perform, stock)
    return Attack(label, defaults, stock, needs=("gradient",), passes=_passes, perform=perform)


# A step `alpha` of None is ε/4.
register("fgsm", _sign_attack("FGSM", "FGSM"))
register("mifgsm", _sign_attack("MI-FGSM", "MIFGSM", alpha=None, steps=5, decay=1.0))
register("pgd", _sign_attack("PGD-10", "PGD", alpha=None, steps=10))
register("pgd20", _sign_attack("PGD-20", "PGD", alpha=None, steps=20))
register("eot_pgd", _sign_attack("EoT PGD-10", "EOTPGD", alpha=None, steps=10, eot_iter=2))
register("eot_pgd20", _sign_attack("EoT PGD-20", "EOTPGD", alpha=None, steps=20, eot_iter=2))
