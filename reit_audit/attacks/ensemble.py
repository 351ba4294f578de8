"""The white-box attack on a model that picks one of a few deterministic models at random.

The mean gradient points between the members, and can miss an image that fools one or two of them.
So this attack first fools each member alone, and then tries to add one member after another.

It need not know how the model is built. Under one seed, each row of a batch is always answered by
the same member, so an image that is put into that row reaches that member.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from reit_audit.attacks.apgd import NOISY_TARGETS, Loss, Reading, apgd, cross_entropy, targeted_dlr
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.square import Square
from reit_audit.attacks.turns import Search
from reit_audit.target import Target, margin
from reit_support.seeds import seeded

MOST_MEMBERS = 8
ROWS = 64  # of each call
SEEDS = 32  # a model may pick one member for a whole batch
ROUNDING = 1e-4  # relative. Two rows whose logits agree this well have the same member.
FAR_ENOUGH = 0.1  # past the boundary, as a share of the clean margin

# From images to the loss that the attack raises, and a margin that is negative once it has won.
Goal = Callable[[Tensor], tuple[Tensor, Tensor]]


class Member(NamedTuple):
    """Under this seed, the member answers these rows."""

    seed: int
    rows: Tensor


class Ensemble(NamedTuple):
    target: Target
    members: list[Member]

    def logits(self, x: Tensor) -> Tensor:
        """Each member's logits for its own images: x is (members, N, C, H, W)."""
        size = min(len(member.rows) for member in self.members)
        return torch.cat([self._few_logits(piece) for piece in x.split(size, 1)], 1)

    def margins(self, x: Tensor, y: Tensor) -> Tensor:
        """Every member's margin on the same images, (members, N)."""
        return margin(self.logits(x.expand(len(self.members), *x.shape)), y)

    def _few_logits(self, x: Tensor) -> Tensor:
        places = [(member.seed, member.rows[: x.shape[1]]) for member in self.members]
        batches = {seed: x.new_zeros(_rows(self.target), *x.shape[2:]) for seed, _ in places}
        for (seed, rows), images in zip(places, x, strict=True):
            batches[seed][rows] = images
        logits = {seed: _under_seed(self.target, seed, batch) for seed, batch in batches.items()}
        return torch.stack([logits[seed][rows] for seed, rows in places])


def _rows(target: Target) -> int:
    return min(ROWS, target.batch_size)


def _under_seed(target: Target, seed: int, batch: Tensor) -> Tensor:
    with seeded("member", seed, model=target.model):
        return target.logits(batch)


@torch.no_grad()
def find_members(target: Target, sample: Tensor) -> list[Member]:
    """Group the rows by their logits on two images. No members if there are too many groups."""
    copies = [image.repeat(_rows(target), 1, 1, 1) for image in sample[:2]]
    members: list[Member] = []
    signatures: list[Tensor] = []
    for seed in range(SEEDS):
        logits = torch.cat([_under_seed(target, seed, batch) for batch in copies], 1)
        for row in logits:
            if not any(_agree(row, known) for known in signatures):
                signatures.append(row)
                members.append(Member(seed, _agree(logits, row).nonzero()[:, 0]))
            if len(members) > MOST_MEMBERS:
                return []
    return members if len(members) > 1 else []


def _agree(logits: Tensor, known: Tensor) -> Tensor:
    return torch.isclose(logits, known, rtol=ROUNDING, atol=ROUNDING).all(-1)


def by_member(target: Target, ball: Ball, steps: int, n_queries: int) -> list[Search]:
    ensemble = Ensemble(target, list(target.found.members))

    def find(x: Tensor, y: Tensor, worst: Tensor) -> list[Tensor]:
        alone = _each_alone(ensemble, x, y, ball, steps, n_queries)
        worst, fooled, can_be_fooled = _fooling_most(ensemble, [worst, *alone], y)
        for member in range(len(ensemble.members)):
            (rows,) = (can_be_fooled[member] & ~fooled[member]).nonzero(as_tuple=True)
            if len(rows):
                wanted = fooled[:, rows]
                wanted[member] = True
                found = _together(ensemble, wanted, x[rows], y[rows], ball, steps, n_queries)
                worst = worst.clone()
                worst[rows], fooled[:, rows], _ = _fooling_most(
                    ensemble, [worst[rows], *found], y[rows]
                )
        return [worst]

    return [Search("by member", find)]


@torch.no_grad()
def _fooling_most(
    ensemble: Ensemble, candidates: list[Tensor], y: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's best candidate, the members that it fools, and those that any candidate does."""
    fooled = torch.stack([ensemble.margins(images, y) < 0 for images in candidates])
    best, images = fooled.sum(1).argmax(0), torch.arange(len(y), device=y.device)
    return torch.stack(candidates)[best, images], fooled[best, :, images].T, fooled.any(0)


def _each_alone(
    ensemble: Ensemble, x: Tensor, y: Tensor, ball: Ball, steps: int, n_queries: int
) -> list[Tensor]:
    """APGD, targeted APGD and Square, on one copy of the images for each member."""
    count = len(ensemble.members)
    x, y = x.repeat(count, 1, 1, 1), y.repeat(count)

    def logits(images: Tensor) -> Tensor:
        return ensemble.logits(images.unflatten(0, (count, -1))).flatten(0, 1)

    def goal(loss: Loss, images: Tensor) -> tuple[Tensor, Tensor]:
        answers = logits(images)
        return loss(answers, y), margin(answers, y)

    others = logits(x).detach().scatter(1, y[:, None], -torch.inf)
    rivals = others.topk(min(NOISY_TARGETS, others.shape[1] - 1)).indices.T
    losses: list[Loss] = [cross_entropy, *(partial(targeted_dlr, wanted=each) for each in rivals)]
    found = [_by_gradient(partial(goal, loss), x, ball, steps) for loss in losses]
    by_margin = partial(goal, lambda answers, labels: -margin(answers, labels))
    found.append(_GoalSquare(ensemble.target, by_margin, ball, n_queries).search(x, y))
    return [copy for images in found for copy in images.chunk(count)]


def _together(
    ensemble: Ensemble,
    wanted: Tensor,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    steps: int,
    n_queries: int,
) -> list[Tensor]:
    """Lower the margins of the `wanted` members (members, N), until each is past its boundary."""
    floor = -FAR_ENOUGH * ensemble.margins(x, y).detach().abs()

    def goal(images: Tensor) -> tuple[Tensor, Tensor]:
        margins = ensemble.margins(images, y)
        loss = -(margins.maximum(floor) * wanted).sum(0)
        return loss, margins.masked_fill(~wanted, -torch.inf).amax(0)

    by_gradient = [_by_gradient(goal, x, ball, steps) for _ in range(2)]
    return [*by_gradient, _GoalSquare(ensemble.target, goal, ball, n_queries).search(x, y)]


def _by_gradient(goal: Goal, x: Tensor, ball: Ball, steps: int) -> Tensor:
    def objective(images: Tensor) -> Reading:
        images = images.detach().requires_grad_()
        loss, margins = goal(images)
        (gradient,) = torch.autograd.grad(loss.sum(), images)
        return Reading(loss.detach(), gradient.nan_to_num(0, 0, 0), margins.detach())

    return apgd(objective, x, ball, steps).least_margin


class _GoalSquare(Square):
    """Square on a goal. It drops no image, because each row has its own member."""

    def __init__(self, target: Target, goal: Goal, ball: Ball, n_queries: int) -> None:
        super().__init__(target, norm=ball.norm, eps=ball.eps, n_queries=n_queries)
        self.goal = goal

    def margin_and_loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        loss, _ = self.goal(x)
        return torch.ones_like(loss), -loss
