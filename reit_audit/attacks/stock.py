"""Running torchattacks as published, which is the paper's protocol."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torchattacks
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.target import Target

TARGETED_DLR_CLASSES = 4  # the targeted difference-of-logits ratio needs this many
SIGN_ATTACKS = ("FGSM", "MIFGSM", "PGD", "EOTPGD")  # they follow the sign of a gradient
STOPS_BY_LUCK = "takes one lucky miss for success and stops"


def arguments_for(
    target: Target, ball: Ball, settings: Mapping[str, Any], bounded: bool
) -> dict[str, Any]:
    """The settings, with what depends on the model and the bound filled in."""
    arguments = dict(settings)
    if "alpha" in arguments and arguments["alpha"] is None:
        arguments["alpha"] = ball.eps / 4  # the paper's 2/255 at 8/255
    if "eot_iter" in arguments and not target.random:
        arguments["eot_iter"] = 1  # every draw of a fixed model gives the same gradient
    if bounded:
        arguments["eps"] = ball.eps
    return arguments


def as_published(
    name: str, target: Target, x: Tensor, y: Tensor, ball: Ball, /, **arguments: Any
) -> Tensor:
    return call_quietly(getattr(torchattacks, name)(target, **arguments), x, y)


def call_quietly(attack: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return attack(x, y).detach()


def drawn_seed() -> int:
    """For a class that seeds itself, and would otherwise use 0 or the clock."""
    return int(torch.randint(2**31, ()))
