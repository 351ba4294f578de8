"""Wide probes by an attacker who has the model, but cannot trust its gradient."""

from torch import Tensor

from reit_audit.attacks.attack import Attack, queries_until_broken, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.probes import PROBE_WIDTH, replayed_probes
from reit_audit.attacks.searches import in_turn
from reit_audit.target import Target


def estimated_gradient(
    target: Target, x: Tensor, y: Tensor, ball: Ball, n_queries: int, width: float
) -> Tensor:
    def search(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return [replayed_probes(target, x, y, ball, n_queries, width)]

    return in_turn(target, x, y, [search], n_queries)


register(
    "estimated_gradient",
    Attack(
        "estimated gradient",
        {"n_queries": 40_000, "width": PROBE_WIDTH},  # enough for every pixel at 32 px
        passes=queries_until_broken,
        perform=estimated_gradient,
    ),
)
