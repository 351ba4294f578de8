"""The paper's protocol: torchattacks, as published."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor

from reit_audit.attacks.ball import Ball, per_image
from reit_audit.attacks.catalog import ATTACKS, Attack, Values
from reit_audit.attacks.onepixel import OnePixel
from reit_audit.attacks.square import Square
from reit_audit.target import Target

TARGETED_DLR_CLASSES = 4
SIGN_ATTACKS = ("FGSM", "MIFGSM", "PGD", "EOTPGD")  # cross-entropy, and L∞ only


def stock_attack(
    name: str, target: Target, x: Tensor, y: Tensor, eps: float, **given: Any
) -> Tensor:
    """A stock attack by name, under L∞."""
    return run(ATTACKS[name], target, x, y, Ball(eps), given)


def run(attack: Attack, target: Target, x: Tensor, y: Tensor, ball: Ball, given: Values) -> Tensor:
    arguments: dict[str, Any] = dict(given)
    if "alpha" in arguments and arguments["alpha"] is None:
        arguments["alpha"] = ball.eps / 4
    if "eot_iter" in arguments and not target.random:
        arguments["eot_iter"] = 1  # a sum of equal gradients points where one does
    if ball.norm == "L2" and attack.stock in SIGN_ATTACKS:
        start = ball.random_point(x) if attack.stock in ("PGD", "EOTPGD") else x
        arguments.setdefault("alpha", ball.eps)  # FGSM takes one whole step
        return _ascend(target, x, y, ball, start, **arguments)
    if attack.bounded:
        arguments["eps"] = ball.eps
    if attack.stock in ("Square", "AutoAttack"):
        # Their default seed is 0, or the clock.
        arguments |= {"norm": ball.norm, "seed": int(torch.randint(2**31, ()))}

    if attack.stock == "AutoAttack":
        built = _autoattack(target, **arguments)
    elif attack.stock == "Square":
        float16 = getattr(target.current_pass, "autocast", None) == torch.float16
        built = Square(target, float16=float16 and not target.random, **arguments)
    elif attack.stock == "OnePixel":
        built = OnePixel(target, inf_batch=target.batch_size, **arguments)
    else:
        built = getattr(torchattacks, str(attack.stock))(target, **arguments)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return built(x, y).detach()


def _autoattack(target: Target, n_queries: int, **arguments: Any) -> Any:
    built = torchattacks.AutoAttack(target, n_classes=target.classes, **arguments)
    stages = built._autoattack.attacks  # APGD, targeted APGD, FAB, Square
    stages[-1] = Square(target, n_queries=n_queries, **arguments)
    if target.classes < TARGETED_DLR_CLASSES:
        del stages[1]
    return built


def _ascend(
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
    """FGSM, MI-FGSM, PGD and EoT PGD under L2: the unit gradient takes the place of its sign."""
    heading = torch.zeros_like(x)
    for _ in range(steps):
        point, gradient = point.detach().requires_grad_(), torch.zeros_like(x)
        for _ in range(eot_iter):
            gradient += torch.autograd.grad(F.cross_entropy(target(point), y), point)[0]
        size = gradient.abs().mean((1, 2, 3)).clamp(min=torch.finfo(x.dtype).tiny)
        heading = decay * heading + gradient / per_image(size)
        point = ball.project(point.detach() + alpha * ball.steepest(heading), x)
    return point
