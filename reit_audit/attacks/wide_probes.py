"""Wide probes by an attacker who sees only logits, and a fresh draw in each answer."""

from torch import Tensor

from reit_audit.attacks import probes
from reit_audit.attacks.attack import QUERIES, Attack, queries_unless_wrong, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.turns import Search
from reit_audit.target import Target


def wide_probes(
    target: Target, ball: Ball, n_queries: int, width: float, in_ball: bool
) -> list[Search]:
    def find(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return [probes.wide_probes(target, x, y, ball.eps, n_queries, width, in_ball, ball.norm)]

    return [Search("wide probes", find, follows_scores=True)]


register(
    "wide_probes",
    Attack(
        "wide probes",
        {"n_queries": QUERIES, "width": probes.PROBE_WIDTH, "in_ball": False},
        sees="logits",
        passes=queries_unless_wrong,
        searches=wide_probes,
    ),
)
