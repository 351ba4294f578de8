"""The stock gradient attacks: torchattacks as published, which is the paper's protocol.

FGSM, MI-FGSM and PGD step along the gradient's sign. DeepFool and CW look for the smallest change.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor

from reit_audit.attacks.ball import Ball, per_image
from reit_audit.target import Target, margin

TARGETED_DLR_CLASSES = 4  # the targeted difference-of-logits ratio needs this many
SIGN_ATTACKS = ("FGSM", "MIFGSM", "PGD", "EOTPGD")  # they follow the sign of a gradient
CW_WEIGHTS = (0.1, 1.0, 10.0, 100.0, 1000.0)
INSIDE = 1 / 512  # a pixel at exactly 0 or 1 is at infinity in CW's variables, and cannot move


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
    quiet = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    with quiet, leaving_the_gpus_seed():
        return attack(x, y).detach()


@contextmanager
def leaving_the_gpus_seed() -> Iterator[None]:
    """Both libraries seed the GPU, and `seeded` cannot put back one that has not started yet."""
    with ExitStack() as stack:
        if not torch.cuda.is_initialized():
            for module, name in (
                (torch.cuda, "manual_seed_all"),
                (torch.cuda.random, "manual_seed"),
            ):
                stack.enter_context(mock.patch.object(module, name))
        yield


def drawn_seed() -> int:
    """For a class that seeds itself, and would otherwise use 0 or the clock."""
    return int(torch.randint(2**31, ()))


def sign_attack(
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
