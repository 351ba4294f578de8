"""APGD on losses that are averaged over the model's draws (expectation over transformation)."""

from functools import partial

import torch
from torch import Tensor

from reit_audit.attacks.attack import Attack, register
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.searches import (
    MOST_DRAWS,
    NOISY_TARGETS,
    SELECTION_DRAWS,
    aiming,
    apgd_passes,
    climbing,
    cross_entropy,
    dlr,
    in_turn,
)
from reit_audit.target import Target, margin


def soft_error(logits: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    """A smooth count of wrong answers.

    Unlike the other losses, it gains nothing from a draw that is wrong already, so against an
    ensemble it turns to the next member.
    """
    return torch.sigmoid(-margin(logits, y) / scale)


def eot_apgd(target: Target, x: Tensor, y: Tensor, ball: Ball, steps: int, draws: int) -> Tensor:
    draws = draws if target.random else 1
    searches = [climbing(target, loss, ball, steps, draws) for loss in (cross_entropy, dlr)]
    if not target.has_mean_field:  # where there is one, `mean_field` aims at each rival
        ranks = range(min(NOISY_TARGETS, target.classes - 1) if target.classes > 2 else 0)
        searches += [aiming(target, rank, ball, steps, max(draws // 4, 1)) for rank in ranks]

    def count_errors(x: Tensor, y: Tensor, worst: Tensor) -> list[Tensor]:
        margins = margin(target.draw_logits(worst, SELECTION_DRAWS), y)
        loss = partial(soft_error, scale=margins.square().mean(0).sqrt() / 4 + 1e-12)
        return climbing(target, loss, ball, steps, draws)(x, y, worst)

    if target.random:
        searches.append(count_errors)
    return in_turn(target, x, y, searches, steps * draws)


register(
    "eot_apgd",
    Attack(
        "EoT-APGD",
        {"steps": 100, "draws": 20},
        needs=("gradient",),
        passes=apgd_passes,
        limits=(("draws", MOST_DRAWS),),
        perform=eot_apgd,
    ),
)
