"""Wide probes by an attacker who sees only logits, and a fresh draw in each answer."""

from torch import Tensor

from reit_audit.attacks import probes
from reit_audit.attacks.attack import QUERIES, Attack, queries_unless_wrong, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.searches import on_a_budget
from reit_audit.target import Target


def wide_probes(
    target: Target, x: Tensor, y: Tensor, ball: Ball, n_queries: int, width: float, in_ball: bool
) -> Tensor:
    def search(x: Tensor, y: Tensor, budget: int) -> Tensor:
        return probes.wide_probes(target, x, y, ball.eps, budget, width, in_ball, ball.norm)

    return on_a_budget(target, x, y, n_queries, search)


register(
    "wide_probes",
    Attack(
        "wide probes",
        {"n_queries": QUERIES, "width": probes.PROBE_WIDTH, "in_ball": False},
        sees="logits",
        passes=queries_unless_wrong,
        perform=wide_probes,
    ),
)
