"""APGD on a loss that is averaged over the model's draws."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_audit.attacks.apgd import Reading, apgd
from reit_audit.attacks.attack import UNBROKEN, Passes, Values
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.stock import TARGETED_DLR_CLASSES
from reit_audit.attacks.turns import Find, Search, Trial
from reit_audit.target import Target, margin

Loss = Callable[[Tensor, Tensor], Tensor]  # of logits (draws, N, classes) and labels (N,)
LossFor = Callable[[Tensor, Tensor, Tensor], Loss]  # from images, labels and the worst points

MOST_DRAWS = 100_000  # the logits of all the draws at one point are held in memory
NOISY_TARGETS = 3  # rival classes to aim at, where each step takes several draws
TRIAL_STEPS = 10  # or a tenth of the steps, if that is more
PROMISE = 0.3


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return -_of_class(F.log_softmax(logits, -1), y)


def dlr(logits: Tensor, y: Tensor) -> Tensor:
    """The difference-of-logits ratio, or the margin where it has too few classes."""
    if logits.shape[-1] < 3:
        return -margin(logits, y)
    top = logits.topk(3).values
    return -margin(logits, y) / (top[..., 0] - top[..., 2] + 1e-12)


def targeted_dlr(logits: Tensor, y: Tensor, wanted: Tensor) -> Tensor:
    lead = _of_class(logits, wanted) - _of_class(logits, y)
    if logits.shape[-1] < TARGETED_DLR_CLASSES:
        return lead
    top = logits.topk(4).values
    return lead / (top[..., 0] - (top[..., 2] + top[..., 3]) / 2 + 1e-12)


def _of_class(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(-1, classes[:, None].expand(*logits.shape[:-1], 1))[..., 0]


def mean_over_draws(target: Target, y: Tensor, loss: Loss, draws: int, x: Tensor) -> Reading:
    """APGD's objective: the loss and its gradient, averaged over draws one call at a time."""
    x = x.detach().requires_grad_()
    losses, margins, gradient = x.new_zeros(len(x)), x.new_zeros(len(x)), torch.zeros_like(x)
    for copies in target.copies_per_call(len(x), draws):
        logits = target.logits(x.repeat(copies, 1, 1, 1)).view(copies, len(x), -1)
        share = loss(logits, y).sum(0) / draws
        gradient += torch.autograd.grad(share.sum(), x)[0].nan_to_num(0, 0, 0)
        losses += share.detach()
        margins += margin(logits.detach(), y).sum(0) / draws
    return Reading(losses, gradient, margins)


def apgd_search(
    name: str, target: Target, loss_for: LossFor, ball: Ball, steps: int, draws: int
) -> Search:
    def taking(steps: int) -> Find:
        def find(x: Tensor, y: Tensor, worst: Tensor) -> list[Tensor]:
            objective = partial(mean_over_draws, target, y, loss_for(x, y, worst), draws)
            return list(apgd(objective, x, ball, steps))

        return find

    trial = Trial(taking(max(steps // 10, TRIAL_STEPS)), PROMISE, taking(steps))
    key = name, target, steps, draws
    return Search(key, taking(steps), trial if steps >= 3 * TRIAL_STEPS else None)


def climbing(target: Target, loss: Loss, ball: Ball, steps: int, draws: int) -> Search:
    """APGD on `loss`."""
    return apgd_search(loss.__name__, target, lambda *_: loss, ball, steps, draws)


def aiming(target: Target, rank: int, ball: Ball, steps: int, draws: int) -> Search:
    """APGD towards each image's nearest wrong class, or with `rank` 1 the next, and so on."""

    def loss_for(x: Tensor, y: Tensor, _: Tensor) -> Loss:
        others = target.draw_logits(x, draws).mean(0).scatter(1, y[:, None], -torch.inf)
        return partial(targeted_dlr, wanted=others.topk(rank + 1).indices[:, rank])

    return apgd_search(f"rival {rank}", target, loss_for, ball, steps, draws)


def apgd_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=settings["steps"] * (3 * settings["draws"] if random else 2) * UNBROKEN)
