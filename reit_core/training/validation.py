"""Accuracy on the validation split after each epoch, and warnings about a run that goes wrong."""

import math
from typing import Any

import torch

from reit_core.training.guards import Guard
from reit_core.training.inputs import collate
from reit_core.training.objectives import pgd
from reit_core.training.settings import TrainSettings
from reit_support import ranks
from reit_support.devices import true_float32
from reit_support.seeds import seeded


def validate(
    guard: Guard, dataset: Any, settings: TrainSettings, device: torch.device
) -> dict[str, float]:
    """Clean and PGD-10 accuracy. Every epoch meets the same random starts and tokens.

    The second is NaN if PGD has no gradient to follow.
    """
    size, logits, is_blind = (
        settings.micro_batch or settings.batch_size,
        guard.logits,
        guard.is_blind(),
    )
    correct = torch.zeros(2, device=device)
    with guard.frozen(), true_float32(device):
        for start in range(0, len(dataset), size)[ranks.rank() :: ranks.world_size()]:
            with seeded("validation", start, model=guard.model):
                items = [dataset[row] for row in range(start, min(start + size, len(dataset)))]
                x, y = (part.to(device) for part in collate(items))
                versions = (x, x if is_blind else pgd(logits, x, y, settings.eps, 10))
                correct += torch.stack([(logits(z).argmax(1) == y).sum() for z in versions])
    clean, robust = torch.tensor(ranks.gather(correct.tolist())).sum(0).tolist()
    return {
        "clean": clean / len(dataset),
        "robust": math.nan if is_blind else robust / len(dataset),
    }


def training_warnings(
    history: list[dict[str, float]],
    classes: int,
    settings: TrainSettings,
    images: float = math.inf,
) -> list[str]:
    """What a person watching the curves would point out, if `images` validation images show it."""
    if "clean" not in history[-1]:
        return []
    warnings, chance = [], 1 / classes
    clean, robust = ([epoch[key] for epoch in history] for key in ("clean", "robust"))
    luck = images**-0.5  # two standard errors of an accuracy, at most
    near_chance = max(clean) <= chance + min(0.05, chance / 2)
    if near_chance and max(clean) + luck < chance + (1 - chance) / 4:
        warnings.append(
            "Validation accuracy stays at chance. Lower lr or eps, set eps_ramp, or train longer."
        )
    halved = max(robust) > chance + 0.05 and robust[-1] < max(robust) / 2
    if halved and robust[-1] + luck < max(robust) - luck and settings.trainer != "natural":
        warnings.append(
            "Robust accuracy fell to under half of its best, as in catastrophic overfitting. "
            "The best epoch is kept; trainer=pgd or a lower lr usually prevents it."
        )
    return warnings
