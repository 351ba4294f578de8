"""The audit's attacks. torchattacks does the searching; what it is told about the model is ours.

A stock attack trusts each answer of the model. These see means over draws, and on a random model
they never stop early: a point just past the boundary of one draw is inside that of the next.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor

from reit_core.evaluation.square import Square
from reit_core.evaluation.stock import TARGETED_DLR_CLASSES
from reit_core.evaluation.target import Target, margin
from reit_core.method.sampler import token_mode

Loss = Callable[[Tensor, Tensor], Tensor]
Search = Callable[[Tensor | slice], list[Tensor]]  # candidates for some rows of the batch


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits, y, reduction="none")


def dlr(logits: Tensor, y: Tensor) -> Tensor:
    """The difference-of-logits ratio, or the margin where it has too few classes."""
    if logits.shape[1] < 3:
        return -margin(logits, y)
    top = logits.topk(3).values
    return -margin(logits, y) / (top[:, 0] - top[:, 2] + 1e-12)


def targeted_dlr(logits: Tensor, y: Tensor, wanted: Tensor) -> Tensor:
    lead = (logits.gather(1, wanted[:, None]) - logits.gather(1, y[:, None]))[:, 0]
    if logits.shape[1] < TARGETED_DLR_CLASSES:
        return lead
    top = logits.topk(4).values
    return lead / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


class _MeanLossAPGD(torchattacks.APGD):
    """APGD whose gradient, step-size rule and best point all follow the mean loss over draws."""

    def __init__(self, target: Target, y: Tensor, eps: float, loss: Loss, steps: int, draws: int):
        super().__init__(target, eps=eps, steps=steps, loss="dlr")
        self.y, self.loss_of, self.draws = y, loss, draws
        self.least_margin = torch.full(y.shape, torch.inf, device=y.device)

    def get_logits(self, inputs: Tensor) -> Tensor:
        x = inputs.detach().requires_grad_()
        loss, margins, gradient = x.new_zeros(len(x)), x.new_zeros(len(x)), torch.zeros_like(x)
        for _ in range(self.draws):
            logits = self.model(x)
            losses = self.loss_of(logits, self.y) / self.draws
            gradient += torch.autograd.grad(losses.sum(), x)[0]
            loss += losses.detach()
            margins += margin(logits.detach(), self.y)
        # The point of highest loss need not be misclassified when another iterate is.
        closer = (margins < self.least_margin).view(-1, 1, 1, 1)
        self.closest: Tensor = torch.where(closer, x, vars(self).get("closest", x)).detach()
        self.least_margin = self.least_margin.minimum(margins)
        # One "logit" with the mean's value and gradient, without keeping every draw's graph.
        return (loss + ((inputs - x.detach()) * gradient).flatten(1).sum(1))[:, None]

    def dlr_loss(self, x: Tensor, y: Tensor) -> Tensor:
        return x[:, 0]

    def candidates(self, x: Tensor) -> list[Tensor]:
        return [self.attack_single_run(x, self.y)[0].detach(), self.closest]


class _AveragedSquare(Square):
    def __init__(self, target: Target, eps: float, n_queries: int, draws: int) -> None:
        # Every draw is paid for, and so is the starting point.
        self.draws = min(draws, n_queries)
        super().__init__(target, eps=eps, n_queries=n_queries // self.draws - 1)

    def margin_and_loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        loss = margin(torch.stack([self.model(x) for _ in range(self.draws)]).mean(0), y)
        return torch.ones_like(loss) if self.model.random else loss, loss  # ≤ 0 stops

    def candidates(self, x: Tensor, y: Tensor) -> list[Tensor]:
        self.init_hyperparam(x)
        return [self.attack_single_run(x, y)[1]]


def eot_apgd(
    target: Target, x: Tensor, y: Tensor, eps: float, steps: int, draws: int
) -> list[Tensor]:
    """APGD on cross-entropy and on DLR, each averaged over draws."""

    def search(loss: Loss, rows: Tensor | slice) -> list[Tensor]:
        count = draws if target.random else 1
        return _MeanLossAPGD(target, y[rows], eps, loss, steps, count).candidates(x[rows])

    return list(_in_turn(target, x, y, [partial(search, cross_entropy), partial(search, dlr)]))


def mean_field(
    target: Target, x: Tensor, y: Tensor, eps: float, steps: int, targets: int, n_queries: int
) -> list[Tensor]:
    """APGD, targeted APGD and Square on the model with each k vᵀ replaced by its expectation."""

    def apgd(wanted: Tensor | None, rows: Tensor | slice) -> list[Tensor]:
        loss = cross_entropy if wanted is None else partial(targeted_dlr, wanted=wanted[rows])
        return _MeanLossAPGD(target, y[rows], eps, loss, steps, 1).candidates(x[rows])

    def square(rows: Tensor | slice) -> list[Tensor]:
        return _AveragedSquare(target, eps, n_queries, 1).candidates(x[rows], y[rows])

    with token_mode(target.model, "mean"):
        others = target(x).scatter(1, y[:, None], -torch.inf)
        rivals = others.topk(min(targets, target.classes - 1)).indices.T
        searches: list[Search] = [partial(apgd, wanted) for wanted in (None, *rivals)]
        return list(_in_turn(target, x, y, [*searches, square]))


def averaged_square(
    target: Target, x: Tensor, y: Tensor, eps: float, n_queries: int, draws: int
) -> list[Tensor]:
    """Square on the mean logits of several draws, all of which count as queries."""

    def search(rows: Tensor | slice) -> list[Tensor]:
        attack = _AveragedSquare(target, eps, n_queries, draws if target.random else 1)
        return attack.candidates(x[rows], y[rows])

    return list(_in_turn(target, x, y, [search]))


def _in_turn(target: Target, x: Tensor, y: Tensor, searches: list[Search]) -> Iterator[Tensor]:
    """Every search's candidates. A fixed model's broken images need no further search."""
    if target.random:
        for search in searches:
            yield from search(slice(None))
        return
    worst = x.clone()
    for search in searches:
        (rows,) = (target(worst).argmax(1) == y).nonzero(as_tuple=True)
        for candidate in search(rows) if len(rows) else ():
            lower = margin(target(candidate), y[rows]) < margin(target(worst[rows]), y[rows])
            worst[rows[lower]] = candidate[lower]
    yield worst
