"""The rule that turns paired outcomes into a verdict. It does not depend on any result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from reit_core.evaluation.results import Estimate, Result, bootstrap

ONE_SEED_ALLOWANCE = 2.0  # points, for the spread over trainings that one seed cannot show
RULE = (
    "The gain is ReiT minus vanilla on the same images. Its 95% interval joins, in quadrature, "
    "a bootstrap over images and Student's t over training seeds "
    f"(with one seed, a fixed {ONE_SEED_ALLOWANCE:g} points). A claimed gain is supported if the "
    "interval lies above 0; otherwise contradicted if it lies below the claim; otherwise "
    "inconclusive."
)


def percent(estimate: Estimate) -> Estimate:
    return Estimate(*(100 * part for part in estimate))


def accuracy(*seeds: Result) -> Estimate:
    """Percent, averaged over training seeds. The interval is over images alone."""
    return percent(bootstrap(np.mean([result.outcomes for result in seeds], axis=0)))


def gain(reit: Sequence[Result], vanilla: Sequence[Result]) -> Estimate:
    """Points, from one result per training seed. The interval counts images and seeds."""
    differences = np.array([a.outcomes - b.outcomes for a, b in zip(reit, vanilla, strict=True)])
    value, low, high = percent(bootstrap(differences.mean(axis=0), lowest=-1))
    spread: Any = ONE_SEED_ALLOWANCE
    if len(differences) > 1:
        by_seed = 100 * differences.mean(axis=1)
        spread = stats.t.ppf(0.975, len(by_seed) - 1) * stats.sem(by_seed)
    below, above = np.hypot([value - low, high - value], spread).tolist()
    return Estimate(value, value - below, value + above)


def verdict(measured: Estimate, claimed: float = 0.0) -> str:
    if measured.low > 0:
        return "supported"
    return "contradicted" if measured.high < claimed else "inconclusive"
