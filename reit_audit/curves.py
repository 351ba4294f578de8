"""Accuracy against ε."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from reit_audit.attacks.catalog import read_attacks
from reit_audit.comparison import percent
from reit_audit.evaluation import evaluate, read_bound
from reit_audit.images import Images


def accuracy_curve(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    eps: Iterable[float | str],
    attacks: Any = ("adaptive",),
    norm: str = "Linf",
    sanity: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """A row for each attack and each ε, with the accuracy in percent and its 95% interval.

    The arguments are `evaluate`'s, and the column `result` holds what it returned. Each ε is an
    evaluation of its own, so noise can make the curve rise within its interval.
    """
    if isinstance(eps, str) or not isinstance(eps, Iterable):
        raise ValueError(f"Give eps as a list, such as [0, 4/255, 8/255], not {eps!r}.")
    radii = sorted({read_bound(radius, norm).eps for radius in eps})
    if not radii:
        raise ValueError("Give at least one eps.")
    source, (names, _) = Images(images, labels), read_attacks(attacks)
    rows = []
    for radius in radii:
        results = evaluate(
            model, source, eps=radius, attacks=attacks, norm=norm, sanity=sanity, **options
        )
        for name in names:
            accuracy = percent(results[name].estimate)
            rows.append(
                {
                    "attack": name,
                    "norm": results[name].norm,
                    "eps": radius,
                    "accuracy": accuracy.value,
                    "accuracy_low": accuracy.low,
                    "accuracy_high": accuracy.high,
                    "result": results[name],
                }
            )
    return pd.DataFrame(rows)
