"""What the audit's attacks are built from: losses, APGD over draws, and which images to attack.

A stock attack trusts each answer of the model. These searches see means over draws, and no lucky
miss stops them: a point just past the boundary of one draw is inside the boundary of the next.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_audit.attacks.apgd import Reading, apgd
from reit_audit.attacks.attack import UNBROKEN, Passes, Values
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.stock import TARGETED_DLR_CLASSES
from reit_audit.target import Target, margin

Loss = Callable[[Tensor, Tensor], Tensor]  # of logits (draws, N, classes) and labels (N,)
# From images, labels and the worst images so far, to candidates within ε of the clean images.
Search = Callable[[Tensor, Tensor, Tensor], list[Tensor]]

SELECTION_DRAWS = 20
MOST_DRAWS = 100_000  # the logits of all the draws at one point are held in memory
# An image is broken once it is wrong on all of these draws. One that is right with probability p
# slips through with (1 − p)¹⁰⁰, which leaves at most 0.4% of its accuracy standing.
BREAKING_DRAWS = (10, 90)
BREAKING_SHARE = 0.025  # the largest share of a query budget that may go to those draws
NOISY_TARGETS = 3  # rival classes to aim at, where each step takes several draws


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


def climbing(target: Target, loss: Loss, ball: Ball, steps: int, draws: int) -> Search:
    """APGD on `loss`."""

    def search(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return list(apgd(partial(mean_over_draws, target, y, loss, draws), x, ball, steps))

    return search


def aiming(target: Target, rank: int, ball: Ball, steps: int, draws: int) -> Search:
    """APGD towards each image's nearest wrong class, or with `rank` 1 the next, and so on."""

    def search(x: Tensor, y: Tensor, worst: Tensor) -> list[Tensor]:
        others = target.draw_logits(x, draws).mean(0).scatter(1, y[:, None], -torch.inf)
        loss = partial(targeted_dlr, wanted=others.topk(rank + 1).indices[:, rank])
        return climbing(target, loss, ball, steps, draws)(x, y, worst)

    return search


def apgd_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=settings["steps"] * (3 * settings["draws"] if random else 2) * UNBROKEN)


def in_turn(target: Target, x: Tensor, y: Tensor, searches: list[Search], passes: int) -> Tensor:
    """Run the searches one after another, and keep the worst candidate for each image.

    Each search gets only the images that are not yet broken, unless finding those would cost more
    than the `passes` that the search itself spends on an image.
    """
    worst, rows = x.clone(), torch.arange(len(x), device=x.device)
    for search in searches:
        if not target.random or passes >= sum(BREAKING_DRAWS):
            rows = rows[_unbroken(target, worst[rows], y[rows])]
        if len(rows) == 0:
            break
        candidates = [worst[rows], *search(x[rows], y[rows], worst[rows])]
        worst[rows] = target.worst_of(candidates, y[rows], min(passes, SELECTION_DRAWS))
    return worst


def on_a_budget(
    target: Target,
    x: Tensor,
    y: Tensor,
    n_queries: int,
    search: Callable[[Tensor, Tensor, int], Tensor],
) -> Tensor:
    """Run a query attack. If the budget allows, part of it first finds the broken images."""
    price = sum(BREAKING_DRAWS) if target.random else 1
    if price > BREAKING_SHARE * n_queries:
        return search(x, y, n_queries)
    found, rows = x.clone(), _unbroken(target, x, y)
    if len(rows) > 0:
        found[rows] = search(x[rows], y[rows], n_queries - price)
    return found


def _unbroken(target: Target, x: Tensor, y: Tensor) -> Tensor:
    """The rows that the model still gets right now and then."""
    broken = torch.ones(len(x), dtype=torch.bool, device=x.device)
    for draws in BREAKING_DRAWS if target.random else (1,):
        (rows,) = broken.nonzero(as_tuple=True)
        if len(rows) > 0:
            broken[rows] = target.score(x[rows], y[rows], draws)[0] == 0
    return (~broken).nonzero(as_tuple=True)[0]
