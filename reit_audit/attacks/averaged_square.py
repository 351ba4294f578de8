"""Square for a random model: it follows the mean of several draws, and no lucky miss stops it."""

from functools import partial

import torch
from torch import Tensor

from reit_audit.attacks.attack import QUERIES, Attack, queries_unless_wrong, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.searches import MOST_DRAWS
from reit_audit.attacks.square import Square
from reit_audit.attacks.turns import Find, Search, Trial
from reit_audit.target import Target, margin

# A trial takes a tenth of the queries. One of under 500 does not tell what the rest will do.
FEWEST_FOR_A_TRIAL = 5000
PROMISE = 0.4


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


def averaged_square(target: Target, ball: Ball, n_queries: int, draws: int) -> list[Search]:
    draws = draws if target.random else 1

    def spending(queries: int) -> Find:
        return lambda x, y, _: [AveragedSquare(target, ball, queries, draws).search(x, y)]

    trial = Trial(spending(n_queries // 10), PROMISE, spending(n_queries - n_queries // 10))
    key = "Square", n_queries, draws
    tries = n_queries >= FEWEST_FOR_A_TRIAL
    return [Search(key, spending(n_queries), trial if tries else None, follows_scores=True)]


register(
    "averaged_square",
    Attack(
        "averaged Square",
        {"n_queries": QUERIES, "draws": 10},
        sees="logits",
        passes=queries_unless_wrong,
        limits=(("draws", MOST_DRAWS),),
        share=0.1,
        searches=averaged_square,
    ),
)
register(
    "single_square",
    Attack(
        "Square without early stop",
        {"n_queries": QUERIES},
        sees="logits",
        passes=queries_unless_wrong,
        share=0.1,
        searches=partial(averaged_square, draws=1),  # one draw for each query suits weak noise
    ),
)
