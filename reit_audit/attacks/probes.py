"""A gradient estimated from logits alone, by probes that are wide enough to rise above noise.

Averaging a small query over n draws cuts its noise by √n, but a query that is n times as wide cuts
it by n, for as long as the model stays nearly linear (Qin et al., NeurIPS 2021). So the image is
cut into cells, and each probe moves every cell up or down at once, by a row of a Hadamard matrix.
The columns are orthogonal, so one sweep through the rows gives each cell's slope, and the columns
that belong to no cell show how much of that is noise. It never waits for the device.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.fft import dct
from torch import Tensor

from reit_audit.attacks.ball import Ball, per_image
from reit_audit.attacks.turns import Search
from reit_audit.target import Target, margin
from reit_support.seeds import seeded

PROBE_WIDTH = 0.08  # chosen on validation images
WIDTH_FACTORS = (1, 1, 3, 0.5)  # a budget of more than two sweeps also tries other widths
RIVALS, TRIED_RIVALS = 9, 3  # classes whose slopes are kept, and those that get a candidate
MOST_DRAWS = 16  # to judge one candidate
ROWS_PER_CELL = 1.25  # the rows beyond one for each cell measure the noise
MOST_ROWS = 4096
WHITE_BOX_SWEEPS = 6

Replay = Callable[[], AbstractContextManager[None]]


class Plan(NamedTuple):
    """How a budget of queries is spent on each image."""

    cell: int  # the side of a cell, in pixels
    rows: int  # of one sweep; each costs two queries
    sweeps: int
    draws: int


class Slopes(NamedTuple):
    values: Tensor  # of the true class's lead over each rival: (N, rivals, C, cells, cells)
    noise: Tensor  # the variance of one of them, (N,)


def wide_probes(
    target: Target, ball: Ball, n_queries: int, width: float, in_ball: bool
) -> list[Search]:
    """The attacker who sees logits, and a fresh draw in each. `in_ball` keeps probes within ε."""

    def find(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        plan = plan_for(x.shape[1:], n_queries, target.random)
        widths = [ball.per_pixel(x)] * plan.sweeps if in_ball else _widths(width, ball, x, plan)
        return [_attack(target, x, y, ball, plan, widths, moving=not in_ball, replaying=False)]

    return [Search("wide probes", find, follows_scores=True)]


def estimated_gradient(target: Target, ball: Ball, n_queries: int, width: float) -> list[Search]:
    """The attacker who has the model, and so can give both ends of a probe the same draw."""

    def find(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        plan = plan_for(x.shape[1:], n_queries, target.random)
        plan = plan._replace(sweeps=min(plan.sweeps, WHITE_BOX_SWEEPS))
        widths = _widths(width, ball, x, plan)
        return [_attack(target, x, y, ball, plan, widths, moving=True, replaying=target.random)]

    return [Search("replayed probes", find, follows_scores=True)]


def plan_for(shape: tuple[int, ...], n_queries: int, random: bool) -> Plan:
    """The finest cells that the budget can sweep twice, and as many sweeps as it then affords."""
    channels, height, width = shape
    draws = min(max(n_queries // 200, 1), MOST_DRAWS) if random else 1
    budget, judging = n_queries - draws, TRIED_RIVALS * draws
    for cell in range(1, max(height, width) + 1):
        cells = channels * math.ceil(height / cell) * math.ceil(width / cell)
        fewest = hadamard_order(math.ceil(ROWS_PER_CELL * cells), +1)
        sweeps = budget // (2 * fewest + judging)
        if sweeps >= 2 and fewest <= MOST_ROWS:
            break
    if sweeps == 0:
        return Plan(cell, 0, 0, draws)
    most = min((budget // sweeps - judging) // 2, max(MOST_ROWS, fewest))
    return Plan(cell, hadamard_order(most, -1), sweeps, draws)


def _widths(width: float, ball: Ball, x: Tensor, plan: Plan) -> list[float]:
    """Never under ε, or a probe would miss the steps of a rounding that the attack can cross."""
    factors = islice(cycle(WIDTH_FACTORS), plan.sweeps)
    return [max(factor * width, ball.per_pixel(x)) for factor in factors]


@torch.no_grad()
def _attack(
    target: Target,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    plan: Plan,
    widths: list[float],
    moving: bool,
    replaying: bool,
) -> Tensor:
    if ball.eps == 0 or not widths:
        return x
    first_logits = target.draw_logits(x, plan.draws)
    best, least_margin = x, _mean_margin(first_logits, y)
    mean_logits = first_logits.mean(0)
    others = mean_logits.scatter(1, y[:, None], -torch.inf)
    rivals = others.topk(min(RIVALS, target.classes - 1)).indices
    classes = torch.cat([y[:, None], rivals], 1)
    leads = _leads(mean_logits, classes)

    matrix, sweeps = hadamard(plan.rows, x), []
    for width in widths:
        centre = best if moving else x
        sweeps.append(_sweep(target, centre, classes, matrix, plan.cell, width, replaying))
        slopes = denoised(pooled(sweeps))
        for candidate in _candidates(slopes, leads, x, ball, plan.cell):
            reached = _mean_margin(target.draw_logits(candidate, plan.draws), y)
            # A tie goes to the later candidate: saturated outputs hide that it is better.
            best = torch.where(per_image(reached <= least_margin), candidate, best)
            least_margin = least_margin.minimum(reached)
    return best


def _mean_margin(draws_of_logits: Tensor, y: Tensor) -> Tensor:
    return margin(draws_of_logits, y).mean(0)


def _leads(logits: Tensor, classes: Tensor) -> Tensor:
    """The first of each image's `classes` minus each of the others."""
    chosen = logits.gather(-1, classes.expand(*logits.shape[:-1], -1))
    return chosen[..., :1] - chosen[..., 1:]


def _sweep(
    target: Target,
    centre: Tensor,
    classes: Tensor,
    matrix: Tensor,
    cell: int,
    width: float,
    replaying: bool,
) -> Slopes:
    count, channels, height, breadth = centre.shape
    grid = (channels, math.ceil(height / cell), math.ceil(breadth / cell))
    cells, rows = math.prod(grid), len(matrix)
    # Random columns and signs spread every probe over all frequencies.
    signs = 2 * torch.randint(2, (rows,), device=matrix.device) - 1
    columns = matrix[:, torch.randperm(rows, device=matrix.device)] * signs
    sweep_seed = int(torch.randint(2**31, (), device="cpu"))

    differences = []
    for number, block in enumerate(columns[:, :cells].split(max(target.batch_size // count, 1))):
        probes = F.interpolate(width * block.reshape(-1, *grid), scale_factor=cell)
        probes = probes[:, None, :, :height, :breadth]
        replay: Replay = nullcontext
        if replaying:
            replay = partial(seeded, sweep_seed, number, model=target.model)
        ends = []
        for sign in (1, -1):
            queries = centre.add(probes, alpha=sign).clamp_(0, 1)
            with replay():
                ends.append(target.logits(queries.flatten(0, 1)))
        differences.append(_leads((ends[0] - ends[1]).view(len(block), count, -1), classes))

    slopes = torch.einsum("pnr,pc->nrc", torch.cat(differences), columns) / (2 * width * rows)
    return Slopes(slopes[..., :cells].unflatten(2, grid), slopes[..., cells:].square().mean((1, 2)))


def pooled(sweeps: list[Slopes]) -> Slopes:
    """The mean of the sweeps, in which a clear one counts for more, and a blank one for nothing."""
    values = torch.stack([sweep.values for sweep in sweeps]).double()
    noise = torch.stack([sweep.noise for sweep in sweeps]).double()
    power = values.square().flatten(2).mean(2)
    signal = (power - noise).clamp(min=0.01 * power)
    weights = signal.sqrt() / (noise + 0.001 * power + 1e-100)
    weights = weights / (weights.sum(0) + 1e-100)
    mean = torch.einsum("sn,sn...->n...", weights, values)
    return Slopes(mean, (weights.square() * noise).sum(0))


def denoised(slopes: Slopes) -> Tensor:
    """A Wiener filter: each band of frequencies shrinks to the share of it that is not noise."""
    values, grid = slopes.values, slopes.values.shape[2:]
    transforms = [
        torch.as_tensor(dct(torch.eye(size).double().numpy(), norm="ortho")).to(
            values.device, non_blocking=True
        )
        for size in grid
    ]
    spectrum = torch.einsum("nrchw,cx,hy,wz->nrxyz", values, *transforms)
    members = _bands(grid).to(values, non_blocking=True)  # (frequencies, bands)
    power = spectrum.square().mean(1).flatten(1) @ members / members.sum(0)
    share = (1 - slopes.noise[:, None] / (power + 1e-100)).clamp(min=0.02)
    spectrum = spectrum * (share @ members.T).view(-1, 1, *grid)
    return torch.einsum("nrxyz,cx,hy,wz->nrchw", spectrum, *transforms)


def _bands(grid: tuple[int, ...]) -> Tensor:
    """Which band each frequency is in: three to every two octaves, grey apart from colour."""
    colour, down, across = torch.meshgrid(*map(torch.arange, grid), indexing="ij")
    band = 2 * (1.5 * (down + across + 1).log2()).long() + (colour > 0)
    return band.flatten()[:, None] == band.unique()


def _candidates(slopes: Tensor, leads: Tensor, x: Tensor, ball: Ball, cell: int) -> list[Tensor]:
    """The best step towards each of the rivals that a linear model would come closest to."""
    if ball.norm == "Linf":
        reach = slopes.abs().flatten(2).sum(2)
    else:
        reach = slopes.flatten(2).norm(dim=2) / cell
    promising = (leads - ball.eps * reach).argsort(1)[:, :TRIED_RIVALS]
    images, candidates = torch.arange(len(x), device=x.device), []
    for rival in promising.T:
        smooth = F.interpolate(slopes[images, rival].to(x), scale_factor=cell, mode="bilinear")
        candidates.append(ball.farthest(x, -smooth[..., : x.shape[2], : x.shape[3]]))
    return candidates


def hadamard_order(size: int, direction: int) -> int:
    """The nearest order from `size`, up or down, of the form prime + 1 and a multiple of 4."""
    while size % 4 or any((size - 1) % d == 0 for d in range(2, math.isqrt(size - 1) + 1)):
        size += direction
    return size


def hadamard(order: int, like: Tensor) -> Tensor:
    """Paley's matrix of ±1 with orthogonal columns, built from the squares modulo a prime."""
    prime = order - 1
    numbers = torch.arange(prime, device=like.device)
    is_square = like.new_full((prime,), -1).index_fill(0, numbers[1:] ** 2 % prime, 1)
    shifts = is_square.repeat(2).unfold(0, prime, 1)[:prime]
    return F.pad(shifts, (1, 0, 1, 0), value=1)
