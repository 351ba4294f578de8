"""A search for the nearest wrong image: targeted FAB (Croce and Hein, ICML 2020), from AutoAttack.

Under L2, APGD can stall far from an image that lies within ε, as it does on models that were
trained under L∞. FAB steps onto the decision boundary, and slides along it towards the clean image.
"""

from contextlib import nullcontext

import torch
from pyautoattack.fab_pt import FABAttack_PT
from torch import Tensor

from reit_audit.attacks.apgd import NOISY_TARGETS
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.turns import Search
from reit_audit.reit import mean_field_of
from reit_audit.target import Target

NOISY_DRAWS = 5  # in each step, where there is no mean field


def fab(target: Target, ball: Ball, steps: int, targets: int) -> list[Search]:
    """One search towards each of the nearest wrong classes."""
    is_noisy = not target.found.has_mean_field
    steady = mean_field_of(target.model) if target.random and not is_noisy else nullcontext
    draws = NOISY_DRAWS if is_noisy else 1

    def mean_logits(x: Tensor) -> Tensor:
        return torch.stack([target.logits(x) for _ in range(draws)]).mean(0)

    def towards(rank: int) -> Search:
        def find(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
            attack = FABAttack_PT(mean_logits, ball.norm, n_iter=steps, device=x.device)
            attack.target_class = rank + 2  # it counts from 1, and the true class is first
            with steady():
                change = (attack.attack_single_run(x, y, is_targeted=True) - x.float()).to(x)
            change = change.nan_to_num(0, 0, 0)
            # A random model is still right on half of its draws at the boundary, so go on to ε.
            return [ball.project(x + change, x), ball.farthest(x, change)]

        return Search(("FAB", rank, steps), find)

    most = min(targets, NOISY_TARGETS) if is_noisy else targets
    return [towards(rank) for rank in range(min(most, target.classes - 1))]
