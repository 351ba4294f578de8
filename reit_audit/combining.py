"""The one rule for the worst case of several results, image by image."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.stats import hypergeom

from reit_audit.attacks.table import ATTACKS
from reit_audit.results import BY_IMAGE, Result, require_same_images

FALSE_SWITCHES = 0.01  # at most this share of images goes to an attack that was only lucky


def lowest(results: Sequence[Result]) -> Result:
    """The first result, with each image's worst outcome. It is never above any of them.

    With one draw the model is taken to be fixed, and each image gets its lowest outcome. On a
    random model the lowest of several noisy counts would understate the accuracy. So each image
    keeps the count of the attack that is strongest overall, unless another attack's count is
    lower by more than chance explains (Fisher's exact test).
    """
    counts, draws = np.array([result.not_wrong.correct for result in results]), results[0].draws
    strongest = int(counts.sum(1).argmin())
    usual, least = counts[strongest], counts.min(0)
    chance = hypergeom.cdf(least, 2 * draws, usual + least, draws)
    is_clear = (draws == 1) | (chance <= FALSE_SWITCHES / max(len(results) - 1, 1))
    sources = np.where(is_clear & (least < usual), counts.argmin(0), strongest)

    def chosen(field: str) -> Any:
        columns = [getattr(result, field) for result in results]
        if any(columns[source] is None for source in set(sources)):
            return None
        values = [columns[source][row] for row, source in enumerate(sources)]
        return torch.stack(values) if field == "adversarial" else values

    # The results hold no distance for each image.
    distance = results[strongest].distance
    return replace(results[0], distance=distance, **{field: chosen(field) for field in BY_IMAGE})


def worst_case(results: Iterable[Result], name: str = "adaptive") -> Result:
    """Combine results of one model on the same images. Its accuracy is never above any of theirs.

    The warnings, the checks and the finding on the gradient are those of the first result.
    """
    results = list(results)
    _require_one_task(results)
    first = results[0]
    return replace(
        lowest(results),
        attack=name,
        eps=max(result.eps for result in _attacks(results)),
        norm=_attacks(results)[0].norm,
        settings={result.attack: result.settings for result in results},
        turns=[],
        warnings=list(first.warnings),
        causes=list(first.causes),
        checks=list(first.checks),
        spent={key: sum(r.spent.get(key, 0) for r in results) for key in first.spent},
    )


def _attacks(results: Sequence[Result]) -> Sequence[Result]:
    """The clean images lie within every bound, whatever ε their result names."""
    return [result for result in results if result.attack != "clean"] or results


def _require_one_task(results: Sequence[Result]) -> None:
    if not results:
        raise ValueError("A worst case needs at least one result.")
    require_same_images(*results)
    if len(draws := sorted({result.draws for result in results})) > 1:
        raise ValueError(f"A worst case needs one number of draws, and these have {draws}.")
    if len(bounds := sorted({f"{r.eps:.6g} in {r.norm}" for r in _attacks(results)})) > 1:
        raise ValueError(f"A worst case needs one ε, and these have {', '.join(bounds)}.")
    for result in results:
        if result.attack in ATTACKS and not ATTACKS[result.attack].bounded:
            raise ValueError(f"{result.attack} leaves the ε ball, so it joins no worst case.")
