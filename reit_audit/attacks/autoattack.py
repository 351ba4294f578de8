"""torchattacks' AutoAttack, with our faster Square as its last stage."""

from typing import Any

import torchattacks
from torch import Tensor

from reit_audit.attacks.attack import UNBROKEN, Attack, Passes, Values, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.square import Square
from reit_audit.attacks.stock import TARGETED_DLR_CLASSES, call_quietly, drawn_seed
from reit_audit.target import Target


def _perform(
    target: Target, x: Tensor, y: Tensor, ball: Ball, n_queries: int, **arguments: Any
) -> Tensor:
    arguments |= {"norm": ball.norm, "seed": drawn_seed()}
    attack = torchattacks.AutoAttack(target, n_classes=target.classes, **arguments)
    stages = attack._autoattack.attacks  # APGD, targeted APGD, FAB, Square
    # FAB works in float32, and would fail to write its result into images of float64.
    in_float32 = stages[2].perturb
    stages[2].perturb = lambda images, labels: in_float32(images.float(), labels).to(images)
    stages[-1] = Square(target, n_queries=n_queries, **arguments)
    if target.classes < TARGETED_DLR_CLASSES:
        del stages[1]
    return call_quietly(attack, x, y)


def _passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(settings["n_queries"] * UNBROKEN, (10 + 30 * (classes - 1)) * UNBROKEN)


register(
    "autoattack",
    Attack(
        "AutoAttack (10-step APGD)",
        {"n_queries": 100},  # of its Square stage, as in the authors' released evaluation
        stock="AutoAttack",
        misleads="drops each image at its first lucky miss",
        needs=("gradient",),
        passes=_passes,
        perform=_perform,
    ),
)
