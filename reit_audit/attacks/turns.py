"""Searches take turns on the images that are left, and each image keeps the worst point found.

A stock attack trusts each answer of the model. Here no lucky miss ends the attack on an image,
because a point just past the boundary of one draw is inside the boundary of the next.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.target import Target, margin, worst_choice
from reit_support.classifiers import answers

# From images, labels and the worst points so far, to candidates within ε of the images.
Find = Callable[[Tensor, Tensor, Tensor], list[Tensor]]

SELECTION_DRAWS = 20
# An image is broken once it is wrong on this many draws and right on none. One that is right with
# probability p slips through with (1 − p)¹⁰⁰, which leaves at most 0.4% of its accuracy standing.
BREAKING_DRAWS = 100
BREAKING_SHARE = 0.025  # the largest share of a query budget that may go to those draws
NOISE_REACH = 3  # a draw is seldom wrong if the mean margin is this many deviations above 0


class Trial(NamedTuple):
    """A short run of a search, which tells a worst case on which images to go on."""

    find: Find
    promise: float  # the fraction of the clean margin that the trial must remove
    rest: Find


class Search(NamedTuple):
    key: Hashable  # equal for two searches that do the same thing
    find: Find
    trial: Trial | None = None
    follows_scores: bool = False  # and not a gradient


@dataclass
class Standing:
    """How far the attack on some images has come."""

    target: Target
    x: Tensor
    y: Tensor
    worst: Tensor
    unbroken: Tensor
    clean_leads: Tensor  # of the true class over each class, (N, classes)
    selection: int = 0  # the passes that went to choosing between points

    @classmethod
    def at_first(cls, target: Target, x: Tensor, y: Tensor) -> Self:
        unbroken = torch.ones_like(y, dtype=torch.bool)
        self = cls(target, x, y, x.clone(), unbroken, x.new_zeros(len(x), target.classes))
        for rows in self._batches(unbroken):
            logits = self._logits([x[rows]], SELECTION_DRAWS)[0]
            self.clean_leads[rows] = _leads(logits, y[rows])
            self._confirm_broken(rows[(answers(logits) != y[rows]).all(0)])
        return self

    def take_turn(self, search: Search, gives_up: bool) -> None:
        find, wanted = search.find, self.unbroken.clone()
        if gives_up and search.trial:
            for rows in self._batches(self.unbroken):
                wanted[rows] = self._improve(rows, search.trial.find) >= search.trial.promise
            find = search.trial.rest
        for rows in self._batches(wanted & self.unbroken):
            self._improve(rows, find)

    def offer(self, images: Tensor) -> None:
        """Take those of the images, found elsewhere, that are worse for the model."""
        for rows in self._batches(self.unbroken):
            self._choose(rows, [images[rows]])

    def _batches(self, wanted: Tensor) -> Iterator[Tensor]:
        (rows,) = wanted.nonzero(as_tuple=True)
        for group in self.target.groups(rows, self.y) if len(rows) else ():
            yield from group.split(self.target.batch_size)

    def _improve(self, rows: Tensor, find: Find) -> Tensor:
        """Search, and return the fraction of each image's clean margin that the search removed."""
        y = self.y[rows]
        logits = self._choose(rows, find(self.x[rows], y, self.worst[rows]))
        # A point is of use once the noise can make it wrong, and no other has a lower margin.
        noise = margin(logits, y).std(1, correction=0).amax(0)
        before, *found = (_leads(draws, y) for draws in logits)
        goal = before.amin(1).minimum(NOISE_REACH * noise)[:, None]
        clean, reached = self.clean_leads[rows], torch.stack(found).amin(0)
        covered = ((clean - reached) / (clean - goal).clamp(min=0)).nan_to_num(0)
        return covered.masked_fill(reached <= goal, 1).amax(1)

    def _choose(self, rows: Tensor, found: list[Tensor]) -> Tensor:
        """Keep each image's worst point. Returns the logits of the former ones and those found."""
        y, candidates = self.y[rows], [self.worst[rows], *found]
        logits = self._logits(candidates, SELECTION_DRAWS)
        choice, images = worst_choice(logits, y), torch.arange(len(y), device=y.device)
        self.worst[rows] = torch.stack(candidates)[choice, images]
        is_always_wrong = (answers(logits) != y).all(1)[choice, images]
        self._confirm_broken(rows[is_always_wrong & (choice > 0)])
        return logits

    def _confirm_broken(self, rows: Tensor) -> None:
        """These rows were wrong on all the selection draws."""
        if self.target.random and len(rows):
            logits = self._logits([self.worst[rows]], BREAKING_DRAWS - SELECTION_DRAWS)[0]
            rows = rows[(answers(logits) != self.y[rows]).all(0)]
        self.unbroken[rows] = False

    def _logits(self, candidates: list[Tensor], draws: int) -> Tensor:
        logits = self.target.on_the_same_draws(candidates, draws)
        self.selection += logits[..., 0].numel()
        return logits


def _leads(logits: Tensor, y: Tensor) -> Tensor:
    """The true class's mean lead over each class. Its lead over itself counts as infinite."""
    mean = logits.mean(0)
    return (mean.gather(1, y[:, None]) - mean).scatter(1, y[:, None], torch.inf)


def in_turn(
    searches: Callable[..., list[Search]],
    target: Target,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    **settings: Any,
) -> Tensor:
    """An attack that was asked for by name, which gives up on no image."""
    standing = Standing.at_first(target, x, y)
    for search in searches(target, ball, **settings):
        standing.take_turn(search, gives_up=False)
    return standing.worst


def on_a_budget(
    searches: Callable[..., list[Search]],
    target: Target,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    n_queries: int,
    **settings: Any,
) -> Tensor:
    """A black-box attack that was asked for by name. With enough queries, it skips wrong images."""
    found, rows = x.clone(), torch.arange(len(x), device=x.device)
    price = BREAKING_DRAWS if target.random else 1
    if price <= BREAKING_SHARE * n_queries:
        rows, n_queries = rows[Standing.at_first(target, x, y).unbroken], n_queries - price
    if len(rows):
        (search,) = searches(target, ball, n_queries, **settings)
        (found[rows],) = search.find(x[rows], y[rows], x[rows])
    return found
