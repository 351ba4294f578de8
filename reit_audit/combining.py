"""The worst case, image by image, of attacks that were run apart and left only their counts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import hypergeom

from reit_audit.attacks.table import ATTACKS
from reit_audit.results import Result, require_same_images

FALSE_SWITCHES = 0.01  # at most this share of images goes to an attack that was only lucky


def worst_case(results: Iterable[Result], name: str = "adaptive") -> Result:
    """Combine results of one model on the same images. Its accuracy is never above any of theirs.

    With one draw the model is taken to be fixed, and each image gets its lowest outcome. On a
    random model the lowest of several noisy counts would understate the accuracy. So each image
    keeps the count of the attack that is strongest overall, unless another attack's count is
    lower by more than chance explains (Fisher's exact test).

    The warnings, the checks and the finding on the gradient are those of the first result.
    """
    results = list(results)
    _require_one_task(results)
    strongest = min(results, key=lambda result: result.accuracy)
    counts, draws = np.array([result.correct for result in results]), strongest.draws
    usual, lowest = np.array(strongest.correct), counts.min(0)
    chance = hypergeom.cdf(lowest, 2 * draws, usual + lowest, draws)
    lower = (draws == 1) | (chance <= FALSE_SWITCHES / max(len(results) - 1, 1))
    return replace(
        results[0],
        attack=name,
        eps=max(result.eps for result in _attacks(results)),
        norm=_attacks(results)[0].norm,
        settings={result.attack: result.settings for result in results},
        correct=np.where(lower, lowest, usual).tolist(),
        distance=strongest.distance,  # the results hold no distance for each image
        adversarial=None,
        unchanged=None,
        turns=[],
        warnings=list(results[0].warnings),
        checks=list(results[0].checks),
        spent={key: sum(r.spent.get(key, 0) for r in results) for key in results[0].spent},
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
