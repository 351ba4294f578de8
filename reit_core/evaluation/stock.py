"""The paper's protocol: torchattacks, as published."""

import warnings
from typing import Any

import torch
import torchattacks
from torch import Tensor

from reit_core.evaluation.catalog import ATTACKS
from reit_core.evaluation.square import Square
from reit_core.evaluation.target import Target

TARGETED_DLR_CLASSES = 4


def stock_attack(
    name: str, target: Target, x: Tensor, y: Tensor, eps: float, **given: Any
) -> Tensor:
    attack = ATTACKS[name]
    arguments: dict[str, Any] = given | ({"eps": eps} if attack.bounded else {})
    if "alpha" in arguments and arguments["alpha"] is None:
        arguments["alpha"] = eps / 4
    if "eot_iter" in arguments and not target.random:
        arguments["eot_iter"] = 1  # the sign of a sum of equal gradients is the sign of one
    if name in ("square", "autoattack"):
        arguments["seed"] = int(torch.randint(2**31, ()))  # their default is 0, or the clock
    if name == "autoattack":
        run = _autoattack(target, **arguments)
    elif name == "square":
        run = Square(target, **arguments)
    else:
        run = getattr(torchattacks, str(attack.stock))(target, **arguments)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return run(x, y).detach()


def _autoattack(target: Target, n_queries: int, **arguments: Any) -> Any:
    run = torchattacks.AutoAttack(target, n_classes=target.classes, **arguments)
    stages = run._autoattack.attacks  # APGD, targeted APGD, FAB, Square
    stages[-1].n_queries = n_queries
    if target.classes < TARGETED_DLR_CLASSES:
        del stages[1]
    return run
