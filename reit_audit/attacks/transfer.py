"""APGD on each surrogate, far past its boundary. The model itself only chooses among the images."""

from reit_audit.attacks.attack import Attack, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.searches import (
    MOST_DRAWS,
    NOISY_TARGETS,
    aiming,
    apgd_passes,
    climbing,
    cross_entropy,
)
from reit_audit.attacks.turns import Search
from reit_audit.target import Target


def transfer(target: Target, ball: Ball, steps: int, draws: int) -> list[Search]:
    searches = []
    for surrogate in target.surrogates:
        assert isinstance(surrogate, Target)
        count = draws if surrogate.random else 1
        ranks = range(min(NOISY_TARGETS, target.classes - 1))
        searches.append(climbing(surrogate, cross_entropy, ball, steps, count))
        searches += [aiming(surrogate, rank, ball, steps, count) for rank in ranks]
    # What a trial on a surrogate does to the model says little about a whole run.
    return [search._replace(trial=None) for search in searches]


register(
    "transfer",
    Attack(
        "transfer from surrogates",
        {"steps": 100, "draws": 20},
        needs=("surrogates",),
        passes=apgd_passes,
        limits=(("draws", MOST_DRAWS),),
        searches=transfer,
    ),
)
