"""The audit's attacks. Each returns candidates: lists of images within ε of the clean ones.

A stock attack trusts each answer of the model. These see means over draws, and on a random model
no lucky miss stops them: a point just past the boundary of one draw is inside that of the next.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_audit.attacks import probes
from reit_audit.attacks.apgd import Reading, apgd
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.square import Square
from reit_audit.attacks.stock import TARGETED_DLR_CLASSES
from reit_audit.target import Target, margin
from reit_core.method.sampler import expectations, mean_mode

Loss = Callable[[Tensor, Tensor], Tensor]  # of logits (draws, N, classes) and labels (N,)
Search = Callable[[Tensor, Tensor, Tensor], list[Tensor]]  # of images, labels, the worst so far

SELECTION_DRAWS = 20
# An image is broken once it is wrong on all of these draws. One that is right with probability p
# slips through with (1 − p)¹⁰⁰, which leaves at most 0.4% of its accuracy standing.
BREAKING_DRAWS = (10, 90)
BREAKING_SHARE = 0.025  # of a query budget, at most, goes to those draws
NOISY_TARGETS = 3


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


def soft_error(logits: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    """A smooth count of wrong answers. Unlike the others, it earns nothing from a draw that is
    wrong already, so against an ensemble it turns to the next member."""
    return torch.sigmoid(-margin(logits, y) / scale)


def _of_class(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(-1, classes[:, None].expand(*logits.shape[:-1], 1))[..., 0]


def mean_over_draws(target: Target, y: Tensor, loss: Loss, draws: int, x: Tensor) -> Reading:
    """APGD's objective. No draw's graph outlives its call."""
    x = x.detach().requires_grad_()
    losses, margins, gradient = x.new_zeros(len(x)), x.new_zeros(len(x)), torch.zeros_like(x)
    for copies in target.copies_per_call(len(x), draws):
        logits = target.logits(x.repeat(copies, 1, 1, 1)).view(copies, len(x), -1)
        share = loss(logits, y).sum(0) / draws
        gradient += torch.autograd.grad(share.sum(), x)[0].nan_to_num(0, 0, 0)
        losses += share.detach()
        margins += margin(logits.detach(), y).sum(0) / draws
    return Reading(losses, gradient, margins)


def eot_apgd(
    target: Target, x: Tensor, y: Tensor, eps: float, steps: int, draws: int, norm: str = "Linf"
) -> list[Tensor]:
    """APGD on cross-entropy and on DLR, averaged over draws; on a random model, on more losses."""
    ball, draws = Ball(eps, norm), draws if target.random else 1
    searches = [_climbing(target, loss, ball, steps, draws) for loss in (cross_entropy, dlr)]
    if not target.has_mean_field:  # where there is one, `mean_field` aims at each rival
        ranks = range(min(NOISY_TARGETS, target.classes - 1) if target.classes > 2 else 0)
        searches += [_aiming(target, rank, ball, steps, max(draws // 4, 1)) for rank in ranks]

    def count_errors(x: Tensor, y: Tensor, worst: Tensor) -> list[Tensor]:
        margins = margin(target.draw_logits(worst, SELECTION_DRAWS), y)
        loss = partial(soft_error, scale=margins.square().mean(0).sqrt() / 4 + 1e-12)
        return _climbing(target, loss, ball, steps, draws)(x, y, worst)

    if target.random:
        searches.append(count_errors)
    return _in_turn(target, x, y, searches, steps * draws)


def mean_field(
    target: Target,
    x: Tensor,
    y: Tensor,
    eps: float,
    steps: int,
    targets: int,
    n_queries: int,
    norm: str = "Linf",
) -> list[Tensor]:
    """APGD, targeted APGD and Square on the model with each k vᵀ replaced by its expectation."""
    # Taken once, so that one compiled pass serves all the searches.
    ball, means = Ball(eps, norm), expectations(target.model)

    def square(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return [_AveragedSquare(target, ball, n_queries, 1).search(x, y)]

    def on_the_mean(search: Search, *arguments: Tensor) -> list[Tensor]:
        with mean_mode(target.model, means):
            return search(*arguments)

    ranks = range(min(targets, target.classes - 1))
    searches = [
        _climbing(target, cross_entropy, ball, steps, 1),
        *(_aiming(target, rank, ball, steps, 1) for rank in ranks),
        square,
    ]
    searches = [partial(on_the_mean, search) for search in searches]
    return _in_turn(target, x, y, searches, steps)


def transfer(
    target: Target, x: Tensor, y: Tensor, eps: float, steps: int, draws: int, norm: str = "Linf"
) -> list[Tensor]:
    """APGD on each surrogate, far past its boundary. The model only chooses among the images."""
    ball, searches = Ball(eps, norm), []
    for surrogate in target.surrogates:
        assert isinstance(surrogate, Target)
        count = draws if surrogate.random else 1
        ranks = range(min(NOISY_TARGETS, target.classes - 1))
        searches.append(_climbing(surrogate, cross_entropy, ball, steps, count))
        searches += [_aiming(surrogate, rank, ball, steps, count) for rank in ranks]
    return _in_turn(target, x, y, searches, steps)


def estimated_gradient(
    target: Target,
    x: Tensor,
    y: Tensor,
    eps: float,
    n_queries: int,
    width: float,
    norm: str = "Linf",
) -> list[Tensor]:
    """Wide probes in the hands of an attacker who has the model and cannot trust its gradient."""

    def search(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return [probes.replayed_probes(target, x, y, Ball(eps, norm), n_queries, width)]

    return _in_turn(target, x, y, [search], n_queries)


def wide_probes(
    target: Target,
    x: Tensor,
    y: Tensor,
    eps: float,
    n_queries: int,
    width: float,
    in_ball: bool,
    norm: str = "Linf",
) -> list[Tensor]:
    """Wide probes in the hands of an attacker who sees logits, and a fresh draw in each."""

    def search(x: Tensor, y: Tensor, budget: int) -> Tensor:
        return probes.wide_probes(target, x, y, eps, budget, width, in_ball, norm)

    return _on_a_budget(target, x, y, n_queries, search)


def averaged_square(
    target: Target, x: Tensor, y: Tensor, eps: float, n_queries: int, draws: int, norm: str = "Linf"
) -> list[Tensor]:
    """Square on the mean logits of several draws, all of which count as queries."""
    ball, draws = Ball(eps, norm), draws if target.random else 1

    def search(x: Tensor, y: Tensor, budget: int) -> Tensor:
        return _AveragedSquare(target, ball, budget, draws).search(x, y)

    return _on_a_budget(target, x, y, n_queries, search)


def single_square(
    target: Target, x: Tensor, y: Tensor, eps: float, n_queries: int, norm: str = "Linf"
) -> list[Tensor]:
    """Square with one draw for each query, which suits weak noise."""
    return averaged_square(target, x, y, eps, n_queries, 1, norm)


class _AveragedSquare(Square):
    def __init__(self, target: Target, ball: Ball, n_queries: int, draws: int) -> None:
        # Every draw is paid for, and so is the starting point.
        self.draws = min(draws, n_queries)
        queries = n_queries // self.draws - 1
        super().__init__(target, norm=ball.norm, eps=ball.eps, n_queries=queries)

    def margin_and_loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        loss = margin(self.model.draw_logits(x, self.draws).mean(0), y)
        return torch.ones_like(loss) if self.model.random else loss, loss  # ≤ 0 stops

    def search(self, x: Tensor, y: Tensor) -> Tensor:
        self.init_hyperparam(x)
        return self.attack_single_run(x, y)[1]


def _climbing(target: Target, loss: Loss, ball: Ball, steps: int, draws: int) -> Search:
    def search(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return list(apgd(partial(mean_over_draws, target, y, loss, draws), x, ball, steps))

    return search


def _aiming(target: Target, rank: int, ball: Ball, steps: int, draws: int) -> Search:
    """APGD towards each image's nearest wrong class, or with `rank` 1 the next, and so on."""

    def search(x: Tensor, y: Tensor, worst: Tensor) -> list[Tensor]:
        others = target.draw_logits(x, draws).mean(0).scatter(1, y[:, None], -torch.inf)
        loss = partial(targeted_dlr, wanted=others.topk(rank + 1).indices[:, rank])
        return _climbing(target, loss, ball, steps, draws)(x, y, worst)

    return search


def _in_turn(
    target: Target, x: Tensor, y: Tensor, searches: list[Search], passes: int
) -> list[Tensor]:
    """The worst that the searches find. Each gets only the images that are not yet broken,
    unless finding those would cost more than its own `passes`."""
    worst, rows = x.clone(), torch.arange(len(x), device=x.device)
    for search in searches:
        if not target.random or passes >= sum(BREAKING_DRAWS):
            rows = rows[_unbroken(target, worst[rows], y[rows])]
        if len(rows) == 0:
            break
        candidates = [worst[rows], *search(x[rows], y[rows], worst[rows])]
        worst[rows] = target.worst_of(candidates, y[rows], min(passes, SELECTION_DRAWS))
    return [worst]


def _on_a_budget(
    target: Target,
    x: Tensor,
    y: Tensor,
    n_queries: int,
    search: Callable[[Tensor, Tensor, int], Tensor],
) -> list[Tensor]:
    """A query attack. Where it can afford to, it first pays to learn which images need none."""
    price = sum(BREAKING_DRAWS) if target.random else 1
    if price > BREAKING_SHARE * n_queries:
        return [search(x, y, n_queries)]
    found, rows = x.clone(), _unbroken(target, x, y)
    if len(rows) > 0:
        found[rows] = search(x[rows], y[rows], n_queries - price)
    return [found]


def _unbroken(target: Target, x: Tensor, y: Tensor) -> Tensor:
    """The rows that the model still gets right now and then."""
    broken = torch.ones(len(x), dtype=torch.bool, device=x.device)
    for draws in BREAKING_DRAWS if target.random else (1,):
        (rows,) = broken.nonzero(as_tuple=True)
        if len(rows) > 0:
            broken[rows] = target.score(x[rows], y[rows], draws)[0] == 0
    return (~broken).nonzero(as_tuple=True)[0]
