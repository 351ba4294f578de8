"""Square for a random model: it follows the mean of several draws, and no lucky miss stops it."""

from functools import partial

import torch
from torch import Tensor

from reit_audit.attacks.attack import QUERIES, Attack, queries_unless_wrong, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.searches import MOST_DRAWS, on_a_budget
from reit_audit.attacks.square import Square
from reit_audit.target import Target, margin


class AveragedSquare(Square):
    def __init__(self, target: Target, ball: Ball, n_queries: int, draws: int) -> None:
        # Every draw counts as a query, and so do those at the starting point.
        self.draws = min(draws, n_queries)
        queries = n_queries // self.draws - 1
        super().__init__(target, norm=ball.norm, eps=ball.eps, n_queries=queries)

    def margin_and_loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        loss = margin(self.model.draw_logits(x, self.draws).mean(0), y)
        return torch.ones_like(loss) if self.model.random else loss, loss  # ≤ 0 stops

    def search(self, x: Tensor, y: Tensor) -> Tensor:
        self.init_hyperparam(x)
        return self.attack_single_run(x, y)[1]


def averaged_square(
    target: Target, x: Tensor, y: Tensor, ball: Ball, n_queries: int, draws: int
) -> Tensor:
    def search(x: Tensor, y: Tensor, budget: int) -> Tensor:
        return AveragedSquare(target, ball, budget, draws if target.random else 1).search(x, y)

    return on_a_budget(target, x, y, n_queries, search)


register(
    "averaged_square",
    Attack(
        "averaged Square",
        {"n_queries": QUERIES, "draws": 10},
        sees="logits",
        passes=queries_unless_wrong,
        limits=(("draws", MOST_DRAWS),),
        perform=averaged_square,
    ),
)
register(
    "single_square",
    Attack(
        "Square without early stop",
        {"n_queries": QUERIES},
        sees="logits",
        passes=queries_unless_wrong,
        perform=partial(averaged_square, draws=1),  # one draw for each query suits weak noise
    ),
)
