"""APGD, targeted APGD and Square on the model with its random term replaced by its expectation."""

from torch import Tensor

from reit_audit.attacks.attack import QUERIES, UNBROKEN, Attack, Passes, Values, register
from reit_audit.attacks.averaged_square import averaged_square
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.searches import aiming, climbing, cross_entropy
from reit_audit.attacks.turns import Find, Search
from reit_audit.reit import mean_field_of
from reit_audit.target import Target


def mean_field(
    target: Target, ball: Ball, steps: int, targets: int, n_queries: int
) -> list[Search]:
    ranks = range(min(targets, target.classes - 1))
    searches = [
        climbing(target, cross_entropy, ball, steps, 1),
        *(aiming(target, rank, ball, steps, 1) for rank in ranks),
        *averaged_square(target, ball, n_queries, 1),
    ]
    if not target.random:
        return searches
    mean = mean_field_of(target.model)

    def on_the_mean(find: Find) -> Find:
        def moved(x: Tensor, y: Tensor, worst: Tensor) -> list[Tensor]:
            with mean():
                return find(x, y, worst)

        return moved

    return [
        Search(
            ("mean field", key),
            on_the_mean(find),
            trial and trial._replace(find=on_the_mean(trial.find), rest=on_the_mean(trial.rest)),
            follows_scores,
        )
        for key, find, trial, follows_scores in searches
    ]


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
        share=0.3,
        searches=mean_field,
    ),
)
