"""APGD, targeted APGD and Square on the model with its random term replaced by its expectation."""

from functools import partial

from torch import Tensor

from reit_audit.attacks.attack import QUERIES, UNBROKEN, Attack, Passes, Values, register
from reit_audit.attacks.averaged_square import AveragedSquare
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.searches import Search, aiming, climbing, cross_entropy, in_turn
from reit_audit.reit import mean_field_of
from reit_audit.target import Target


def mean_field(
    target: Target, x: Tensor, y: Tensor, ball: Ball, steps: int, targets: int, n_queries: int
) -> Tensor:
    on_mean = mean_field_of(target.model)

    def square(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return [AveragedSquare(target, ball, n_queries, 1).search(x, y)]

    def on_the_mean(search: Search, *arguments: Tensor) -> list[Tensor]:
        with on_mean():
            return search(*arguments)

    ranks = range(min(targets, target.classes - 1))
    searches = [
        climbing(target, cross_entropy, ball, steps, 1),
        *(aiming(target, rank, ball, steps, 1) for rank in ranks),
        square,
    ]
    searches = [partial(on_the_mean, search) for search in searches]
    return in_turn(target, x, y, searches, steps)


def _passes(settings: Values, classes: int, random: bool) -> Passes:
    runs = 1 + min(settings["targets"], classes - 1)
    return Passes(settings["n_queries"] * UNBROKEN, settings["steps"] * runs * UNBROKEN)


register(
    "mean_field",
    Attack(
        "mean-field transfer",
        {"steps": 100, "targets": 9, "n_queries": QUERIES},
        needs=("gradient", "mean field"),
        passes=_passes,
        perform=mean_field,
    ),
)
