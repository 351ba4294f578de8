"""torchattacks' Square, with an inner loop that never waits for the device.

Windows are drawn on the host. A broken image is masked at once, so that no later query changes
it, and is dropped from the batch at the next of a few pauses.

Under L∞, on square float32 images and a fixed model, one seed gives torchattacks' images bit for
bit, provided that the model's logits do not depend on the size of the batch. Elsewhere the search
follows the same rules, and the images differ:

- A random model, and the signs that L2 draws for each image, use up other random numbers while a
  broken image waits for the next pause.
- A window never exceeds the shorter side of the image. torchattacks' first windows can, once the
  longer side is more than about 1 / `p_init` times the shorter, and are then misplaced.
- In float64, pixels that no window has touched can differ by ε's rounding to float32.
"""

import copy
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.stock import call_quietly, drawn_seed
from reit_audit.attacks.turns import Find, Search, Trial
from reit_audit.target import Target, margin

Window = tuple[Any, ...]  # an index into a batch of images
TINY = 1e-12
# A trial takes a tenth of the queries. One of under 500 does not tell what the rest will do.
FEWEST_FOR_A_TRIAL = 5000
# On the validation images of APGD, every trial before a new success had covered 0.69 or more.
PROMISE = 0.4


class Square(torchattacks.Square):
    """Untargeted, with torchattacks' arguments. A subclass may override `margin_and_loss`."""

    # Queries between two pauses. Most images break early, so the pauses start close together.
    shortest_stretch = 4
    longest_stretch = 250

    def margin_and_loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """For each image, a margin that ends its search at 0 or less, and the loss to lower."""
        logits = self.get_logits(x)
        lead = margin(logits, y)
        loss = lead if self.loss == "margin" else -F.cross_entropy(logits, y, reduction="none")
        return lead, loss

    def search(self, x: Tensor, y: Tensor) -> Tensor:
        """The best images of one run, whether or not they are misclassified."""
        self.init_hyperparam(x)
        return self.attack_single_run(x, y)[1]

    @torch.no_grad()
    def attack_single_run(self, x: Tensor, y: Tensor) -> tuple[None, Tensor]:
        propose = self._repaint if self.norm == "Linf" else self._move_mass
        found = self._stripes(x) if self.norm == "Linf" else self._tiles(x)
        lead, least = self.margin_and_loss(found, y)
        rows, unbroken = torch.arange(len(x), device=x.device), lead > 0
        for stretch in self._stretches():
            (left,) = unbroken.nonzero(as_tuple=True)  # the only wait for the device
            if len(left) == 0:
                break
            rows, least, unbroken = rows[left], least[left], unbroken[left]
            clean, labels, best = x[rows], y[rows], found[rows]
            for query in stretch:
                window, proposal = propose(query, clean, best)
                before = best[window].clone()
                best[window] = proposal
                lead, loss = self.margin_and_loss(best, labels)
                keep = unbroken & ((loss < least) | (lead <= 0))
                best[window] = torch.where(keep.view(-1, 1, 1, 1), proposal, before)
                least, unbroken = least.minimum(loss), unbroken & (lead > 0)
            found[rows] = best
        return None, found

    def _stretches(self) -> Iterator[range]:
        start = 0
        while start < self.n_queries:
            length = min(max(start // 8, self.shortest_stretch), self.longest_stretch)
            yield range(start, min(start + length, self.n_queries))
            start += length

    def _stripes(self, x: Tensor) -> Tensor:
        """The start under L∞: each column of each channel goes up or down by ε."""
        count, channels, _, width = x.shape
        return (x + self.eps * self._signs(x, count, channels, 1, width)).clamp(0, 1)

    def _repaint(self, query: int, clean: Tensor, best: Tensor) -> tuple[Window, Tensor]:
        """A query under L∞: each channel of one window goes to an end of its range."""
        window = self._window(clean, self._side(query, clean))
        moved = best[window] + 2.0 * self.eps * self._signs(clean, clean.shape[1], 1, 1)
        return window, moved.clamp(clean[window] - self.eps, clean[window] + self.eps).clamp(0, 1)

    def _tiles(self, x: Tensor) -> Tensor:
        """The start under L2: a grid of bumps, five to the shorter side."""
        height, width = x.shape[2:]
        side = max(min(height, width) // 5, 1)
        border = max(min(height, width) - 5 * side, 0) // 2
        change = torch.zeros_like(x)
        for top in range(border, height - side + 1, side):
            for left in range(border, width - side + 1, side):
                change[..., top : top + side, left : left + side] = self._bump(x, side)
        return self._on_sphere(x, change)

    def _move_mass(self, query: int, clean: Tensor, best: Tensor) -> tuple[Window, Tensor]:
        """A query under L2: one window is emptied, and its share of ε goes to a bump in another."""
        side = min(max(self._side(query, clean), 3) | 1, *clean.shape[2:])  # odd, if it fits
        target, source = self._window(clean, side), self._window(clean, side)
        change = best - clean
        both = torch.zeros_like(change[:1, :1])
        both[target] = both[source] = 1
        # Clipping to [0, 1] leaves some of ε unspent, and the channels share that.
        unspent = (change.new_full((), self.eps) ** 2 - _length(change, 3) ** 2).clamp(min=0)
        budget = (unspent / clean.shape[1] + _length(change * both, 3) ** 2).sqrt()
        bump = self._bump(clean, side) + change[target] / (_length(change[target], 2) + TINY)
        change[source] = 0
        change[target] = bump / (_length(bump, 2) + TINY) * budget
        return (...,), self._on_sphere(clean, change)

    def _on_sphere(self, clean: Tensor, change: Tensor) -> Tensor:
        return (clean + change / (_length(change, 3) + TINY) * self.eps).clamp(0, 1)

    def _side(self, query: int, x: Tensor) -> int:
        area = self.p_selection(query) * x[0].numel() / x.shape[1]
        return min(max(round(math.sqrt(area)), 1), *x.shape[2:])

    @cached_property
    def _host(self) -> "Square":
        """This attack on the CPU, for torchattacks' own random draws."""
        twin = copy.copy(self)
        twin.device = torch.device("cpu")
        return twin

    def _window(self, x: Tensor, side: int) -> Window:
        top, left = (int(self._host.random_int(0, length - side)) for length in x.shape[2:])
        return ..., slice(top, top + side), slice(left, left + side)

    def _signs(self, x: Tensor, *shape: int) -> Tensor:
        return self._host.random_choice(shape).to(x.device, non_blocking=True)

    def _bump(self, x: Tensor, side: int) -> Tensor:
        """A peak beside a trough, with a sign of its own for each image and channel."""
        shape = self._host.eta(side).contiguous().to(x.device, non_blocking=True)
        return shape * self._signs(x, *x.shape[:2], 1, 1)


def _length(x: Tensor, dimensions: int) -> Tensor:
    """The L2 norm over the last `dimensions`, which are kept with size 1."""
    return (x**2).sum(tuple(range(-dimensions, 0)), keepdim=True).sqrt()


def square(target: Target, x: Tensor, y: Tensor, ball: Ball, **arguments: Any) -> Tensor:
    arguments |= {"norm": ball.norm, "seed": drawn_seed()}
    return call_quietly(Square(target, **arguments), x, y)


class AveragedSquare(Square):
    """For a random model: it follows the mean of several draws, and no lucky miss stops it."""

    def __init__(self, target: Target, ball: Ball, n_queries: int, draws: int) -> None:
        # Every draw counts as a query, and so do those at the starting point.
        self.draws = min(draws, n_queries)
        queries = n_queries // self.draws - 1
        super().__init__(target, norm=ball.norm, eps=ball.eps, n_queries=queries)

    def margin_and_loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        loss = margin(self.model.draw_logits(x, self.draws).mean(0), y)
        return torch.ones_like(loss) if self.model.random else loss, loss  # ≤ 0 stops


def averaged_square(target: Target, ball: Ball, n_queries: int, draws: int) -> list[Search]:
    draws = draws if target.random else 1

    def spending(queries: int) -> Find:
        return lambda x, y, _: [AveragedSquare(target, ball, queries, draws).search(x, y)]

    trial = Trial(spending(n_queries // 10), PROMISE, spending(n_queries - n_queries // 10))
    key = "Square", n_queries, draws
    tries = n_queries >= FEWEST_FOR_A_TRIAL
    return [Search(key, spending(n_queries), trial if tries else None, follows_scores=True)]
