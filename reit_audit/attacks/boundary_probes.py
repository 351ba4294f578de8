"""Probes at the decision boundary, which no reshaping of the logits can turn the wrong way.

A defence may bend, mirror or rescale its logits and keep every prediction, so that a search by
scores walks away from the boundary (Chen et al., NeurIPS 2022). It cannot move the boundary. So
this attack finds the boundary by bisection along a ray from the image, estimates its normal from
probes that fall on both sides, and takes that normal for its next ray, much as HopSkipJump does
(Chen, Jordan and Wainwright, 2020). It reads the side on which each probe falls, and the order of
the scores on each side where that order proves informative. It never reads their size.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_audit.attacks import probes
from reit_audit.attacks.ball import Ball, per_image
from reit_audit.attacks.turns import Search
from reit_audit.target import Target, worst_choice
from reit_support.classifiers import answers

Ask = Callable[[Tensor], Tensor]  # from points (P, N, C, H, W) to logits (P, N, classes)

QUERIES_PER_RIVAL = 1100  # a budget of 5,000 tries the five nearest wrong classes
TRIAL_SHARES = (0.013, 0.05)  # of the budget, for a rival's sweep in the first and second round
FINAL_SHARES = (0.25, 0.75)  # of what the trials leave, for the sweeps against the closest rival
NOISY_SWEEPS = 3
STARTS = 16  # random rays, among which one should cross the boundary
NEAREST, FARTHEST = 1e-4, 1.0  # the range of a bisection, as the change of a typical pixel
BISECTIONS = 14
NOISY_BISECTIONS, NOISY_DRAWS = 8, 5


class Boundary(NamedTuple):
    """The decision boundary between each image's true class and one rival class."""

    ask: Ask
    x: Tensor
    y: Tensor
    rival: Tensor

    def outcome(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Whether the rival has caught up at each point, and the true class's lead over it."""
        logits = self.ask(points.clamp(0, 1))
        images = torch.arange(len(self.x), device=self.x.device)
        lead = logits[:, images, self.y] - logits[:, images, self.rival]
        # The second test lets a model that gives only labels tie every class that it did not pick.
        return (answers(logits) != self.y) & (lead <= 0), lead

    def along(self, ray: Tensor, distance: Tensor) -> Tensor:
        return (self.x + per_image(distance) * ray).clamp(0, 1)

    def crossing(self, ray: Tensor, steps: int, draws: int = 1) -> tuple[Tensor, Tensor]:
        """The distances along `ray` just before and just past the boundary.

        The second is FARTHEST if the ray never crosses. Each step halves the logarithm of their
        ratio, and follows the majority of `draws`.
        """
        before, past = (self.x.new_full((len(ray),), end) for end in (NEAREST, FARTHEST))
        for _ in range(steps):
            middle = (before * past).sqrt()
            points = self.along(ray, middle).expand(draws, *ray.shape)
            crossed = 2 * self.outcome(points)[0].sum(0) > draws
            before, past = torch.where(crossed, before, middle), torch.where(crossed, middle, past)
        return before, past

    def sweep(self, centre: Tensor, width: float, queries: int) -> probes.Slopes:
        """The slope of the lead in each cell, up to a factor, from at most `queries` probes."""
        rows = probes.hadamard_order(min(queries, probes.MOST_ROWS), -1)
        grid = _finest_grid(centre.shape[1:], rows)
        # The first column is constant. Without it, an offset of the scores reaches no slope.
        columns = probes.hadamard(rows, centre)[:, 1 + torch.randperm(rows - 1)]
        columns = columns * _signs(centre, rows - 1)
        cells, outcomes = math.prod(grid), []
        for block in columns[:, :cells].split(max(2**22 // centre.numel(), 1)):
            moves = F.interpolate(
                width * block.reshape(-1, *grid), centre.shape[2:], mode="nearest-exact"
            )
            outcomes.append(self.outcome(centre + moves[:, None]))
        crossed, lead = map(torch.cat, zip(*outcomes, strict=True))

        # A reading that is linear in the probes leaves nothing in the columns without a cell.
        slopes = torch.einsum("knp,pc->knc", _readings(crossed.T, lead.T), columns)
        noise, power = slopes[..., cells:].square().mean(2), slopes.square().mean(2)
        unexplained = (noise / power).nan_to_num(torch.inf)
        unexplained[0] *= 0.99  # if all probes fall on one side, the first two readings tie
        clearest = unexplained.argmin(0)
        chosen = clearest, torch.arange(len(centre), device=centre.device)
        return probes.Slopes(slopes[chosen][:, None, :cells].unflatten(2, grid), noise[chosen])


def _readings(crossed: Tensor, lead: Tensor) -> Tensor:
    """Three guesses at the lead before it was reshaped, each (N, probes).

    The score grows away from the boundary, or it shrinks, or only the side can be trusted.
    """
    side, rank = 1 - 2 * crossed.to(lead), _ranks(lead.abs())
    orders = torch.stack([side * rank, side * (1 - rank), side])
    # The true lead is a sum over many cells, so its values across the probes are normal.
    return torch.special.ndtri(_ranks(orders))


def _ranks(values: Tensor) -> Tensor:
    """The quantile of each value in its row, inside (0, 1). Equal values share one."""
    values = values.contiguous()
    ordered = values.sort().values
    places = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
    return places.to(values) / (2 * values.shape[-1])


def _finest_grid(shape: tuple[int, ...], rows: int) -> tuple[int, int, int]:
    """The channels, and the cells down and across, that a sweep of so many rows can resolve."""
    channels, height, width = shape
    cells = int(rows / probes.ROWS_PER_CELL) // channels
    down = min(max(math.isqrt(cells * height // width), 1), height, cells)
    return channels, down, min(cells // down, width)


def _signs(like: Tensor, *shape: int) -> Tensor:
    return 2 * torch.randint(2, shape, device=like.device).to(like) - 1


def fewest_probes(x: Tensor) -> int:
    """A sweep needs this many probes for one cell in each channel."""
    return probes.hadamard_order(2 * x.shape[1] + 2, +1)


def downhill(sweeps: list[probes.Slopes], x: Tensor, ball: Ball) -> Tensor:
    """The ray along which the lead falls fastest, scaled to move a typical pixel by 1."""
    slopes = probes.denoised(probes.pooled(sweeps))[:, 0].to(x)
    ray = ball.steepest(-F.interpolate(slopes, x.shape[2:], mode="bilinear"))
    return ray if ball.norm == "Linf" else ray * math.sqrt(x[0].numel())


class _Attempt(NamedTuple):
    """How far the attack has come against one rival of each image."""

    rival: Tensor
    ray: Tensor
    distance: Tensor  # along the ray to the boundary


def _closest(attempts: list[_Attempt], count: int) -> list[_Attempt]:
    """For each image, the `count` attempts with the shortest distance."""
    rivals, rays, distances = map(torch.stack, zip(*attempts, strict=True))
    images = torch.arange(rivals.shape[1], device=rivals.device)
    best = distances.argsort(dim=0, stable=True)[:count]
    return [_Attempt(rivals[k, images], rays[k, images], distances[k, images]) for k in best]


class _Attacker:
    def __init__(self, target: Target, x: Tensor, y: Tensor, ball: Ball) -> None:
        self.target, self.x, self.y, self.ball = target, x, y, ball
        # A random model needs probes that rise above its noise, and several draws to tell a side.
        self.width = probes.PROBE_WIDTH if target.random else ball.per_pixel(x) / 2
        self.steps, self.draws = (
            (NOISY_BISECTIONS, NOISY_DRAWS) if target.random else (BISECTIONS, 1)
        )
        self.bisection_cost = self.steps * self.draws

    def from_the_boundary(self, budget: int) -> Tensor:
        """Every rival gets two coarse sweeps, half of them a finer one, the closest the rest."""
        count = min(budget // QUERIES_PER_RIVAL + 1, probes.RIVALS, self.target.classes - 1)
        finalists = math.ceil(count / 2)
        coarse, finer = (self.bisection_cost + int(share * budget) for share in TRIAL_SHARES)
        budget -= self.draws + count * (STARTS + self.bisection_cost + 2 * coarse)
        budget -= finalists * finer
        if budget < 0:
            return self.x
        attempts = [self._start(rival) for rival in self._rivals(count)]
        for _ in range(2):  # the first starts far from the image, where the normal is another
            attempts = [self._improved(attempt, coarse) for attempt in attempts]
        attempts = [self._improved(attempt, finer) for attempt in _closest(attempts, finalists)]
        (closest,) = _closest(attempts, 1)
        if self.target.random:  # coarser sweeps that are pooled stand more noise
            closest = self._improved(closest, budget // NOISY_SWEEPS, NOISY_SWEEPS)
        else:
            for share in FINAL_SHARES:
                closest = self._improved(closest, int(share * budget))
        return self.ball.farthest(self.x, closest.ray)

    def from_inside(self, budget: int) -> Tensor:
        """Within the ball the boundary is out of reach, so each slope is tried both ways."""
        x, ball, count = self.x, self.ball, min(probes.TRIED_RIVALS, self.target.classes - 1)
        queries, candidates = (budget - self.draws) // count - 2 * self.draws, []
        if queries < fewest_probes(x):
            return x
        for rival in self._rivals(count):
            ray = downhill([self._boundary(rival).sweep(x, ball.per_pixel(x), queries)], x, ball)
            candidates += [ball.farthest(x, ray), ball.farthest(x, -ray)]
        choice = worst_choice(self.target.on_the_same_draws(candidates, self.draws), self.y)
        return torch.stack(candidates)[choice, torch.arange(len(x), device=x.device)]

    def _rivals(self, count: int) -> Tensor:
        logits = self.target.draw_logits(self.x, self.draws).mean(0)
        return logits.scatter(1, self.y[:, None], -torch.inf).topk(count).indices.T

    def _boundary(self, rival: Tensor) -> Boundary:
        def ask(points: Tensor) -> Tensor:
            return self.target.logits(points.flatten(0, 1)).unflatten(0, points.shape[:2])

        return Boundary(ask, self.x, self.y, rival)

    def _start(self, rival: Tensor) -> _Attempt:
        """The first of a few random rays, ever longer, that crosses the boundary."""
        x, boundary = self.x, self._boundary(rival)
        ray, found = torch.zeros_like(x), torch.zeros_like(rival, dtype=torch.bool)
        for number in range(STARTS):
            cells = max(max(x.shape[2:]) >> number % 4, 1)
            tried = F.interpolate(_signs(x, *x.shape[:2], cells, cells), x.shape[2:])
            ray = torch.where(per_image(found), ray, tried)
            found |= boundary.outcome(x + FARTHEST * (number + 1) / STARTS * tried[None])[0][0]
        return _Attempt(rival, ray, boundary.crossing(ray, self.steps, self.draws)[1])

    def _improved(self, attempt: _Attempt, queries: int, sweeps: int = 1) -> _Attempt:
        """Turn the ray towards the boundary's normal. Each sweep costs at most `queries`."""
        if (rows := queries - self.bisection_cost) < fewest_probes(self.x):
            return attempt
        (rival, ray, distance), slopes = attempt, []
        boundary = self._boundary(rival)
        for _ in range(sweeps):
            slopes.append(boundary.sweep(boundary.along(ray, distance), self.width, rows))
            turned = downhill(slopes, self.x, self.ball)
            reached = boundary.crossing(turned, self.steps, self.draws)[1]
            # On a random model, the pooled sweeps are more reliable than one bisection.
            better = reached < FARTHEST if self.target.random else reached <= distance
            ray = torch.where(per_image(better), turned, ray)
            distance = torch.where(better, reached, distance)
        return _Attempt(rival, ray, distance)


def boundary_probes(target: Target, ball: Ball, n_queries: int, in_ball: bool) -> list[Search]:
    @torch.no_grad()
    def find(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        attacker = _Attacker(target, x, y, ball)
        return [(attacker.from_inside if in_ball else attacker.from_the_boundary)(n_queries)]

    return [Search("boundary probes", find, follows_scores=True)]
