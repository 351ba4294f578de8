"""Wide probes by an attacker who has the model, but cannot trust its gradient."""

from torch import Tensor

from reit_audit.attacks.attack import Attack, queries_until_broken, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.probes import PROBE_WIDTH, replayed_probes
from reit_audit.attacks.turns import Search
from reit_audit.target import Target


def estimated_gradient(target: Target, ball: Ball, n_queries: int, width: float) -> list[Search]:
    def find(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return [replayed_probes(target, x, y, ball, n_queries, width)]

    return [Search("replayed probes", find, follows_scores=True)]


register(
    "estimated_gradient",
    Attack(
        "estimated gradient",
        {"n_queries": 40_000, "width": PROBE_WIDTH},  # enough for every pixel at 32 px
        passes=queries_until_broken,
        searches=estimated_gradient,
        follows="averaged_square",
    ),
)
