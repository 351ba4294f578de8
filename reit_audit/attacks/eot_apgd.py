"""APGD on losses that are averaged over the model's draws (expectation over transformation)."""

from functools import partial

import torch
from torch import Tensor

from reit_audit.attacks.attack import Attack, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.searches import (
    MOST_DRAWS,
    NOISY_TARGETS,
    Loss,
    aiming,
    apgd_passes,
    apgd_search,
    climbing,
    cross_entropy,
    dlr,
)
from reit_audit.attacks.turns import SELECTION_DRAWS, Search
from reit_audit.target import Target, margin


def soft_error(logits: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    """A smooth count of wrong answers.

    Unlike the other losses, it gains nothing from a draw that is wrong already, so against an
    ensemble it turns to the next member.
    """
    return torch.sigmoid(-margin(logits, y) / scale)


def eot_apgd(target: Target, ball: Ball, steps: int, draws: int) -> list[Search]:
    draws = draws if target.random else 1
    searches = [climbing(target, loss, ball, steps, draws) for loss in (cross_entropy, dlr)]
    if not target.has_mean_field:  # where there is one, `mean_field` aims at each rival
        ranks = range(min(NOISY_TARGETS, target.classes - 1) if target.classes > 2 else 0)
        searches += [aiming(target, rank, ball, steps, max(draws // 4, 1)) for rank in ranks]

    def count_errors(x: Tensor, y: Tensor, worst: Tensor) -> Loss:
        margins = margin(target.draw_logits(worst, SELECTION_DRAWS), y)
        return partial(soft_error, scale=margins.square().mean(0).sqrt() / 4 + 1e-12)

    if target.random:
        searches.append(apgd_search("errors", target, count_errors, ball, steps, draws))
    return searches


register(
    "eot_apgd",
    Attack(
        "EoT-APGD",
        {"steps": 100, "draws": 20},
        needs=("gradient",),
        passes=apgd_passes,
        limits=(("draws", MOST_DRAWS),),
        share=0.3,
        searches=eot_apgd,
    ),
)
