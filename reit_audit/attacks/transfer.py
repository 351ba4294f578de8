"""APGD on each surrogate, far past its boundary. The model itself only chooses among the images."""

from torch import Tensor

from reit_audit.attacks.attack import Attack, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.searches import (
    MOST_DRAWS,
    NOISY_TARGETS,
    aiming,
    apgd_passes,
    climbing,
    cross_entropy,
    in_turn,
)
from reit_audit.target import Target


def transfer(target: Target, x: Tensor, y: Tensor, ball: Ball, steps: int, draws: int) -> Tensor:
    searches = []
    for surrogate in target.surrogates:
        assert isinstance(surrogate, Target)
        count = draws if surrogate.random else 1
        ranks = range(min(NOISY_TARGETS, target.classes - 1))
        searches.append(climbing(surrogate, cross_entropy, ball, steps, count))
        searches += [aiming(surrogate, rank, ball, steps, count) for rank in ranks]
    return in_turn(target, x, y, searches, steps)


register(
    "transfer",
    Attack(
        "transfer from surrogates",
        {"steps": 100, "draws": 20},
        needs=("surrogates",),
        passes=apgd_passes,
        limits=(("draws", MOST_DRAWS),),
        perform=transfer,
    ),
)
