"""Several models side by side: accuracies and paired gains, in percent, with 95% intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from reit_audit.results import Estimate, Result, bounded_mean, require_same_images, settled
from reit_support.settings import unknown

# What `evaluate` returns, or a part of it. A sequence has one entry for each training seed.
Evaluation = Result | Mapping[Any, Result | Sequence[Result]]
Evaluations = Evaluation | Sequence[Evaluation]

IMAGES_ALONE = "images alone"
THESE_TWO = "for these two trained models"


def percent(estimate: Estimate) -> Estimate:
    return Estimate(*(settled(100 * part) for part in estimate))


def accuracy(*seeds: Result) -> Estimate:
    """Percent, averaged over training seeds. The interval is over images alone."""
    require_same_images(*seeds)
    return percent(bounded_mean(_mean_outcomes(seeds)))


def wrong_answers(*seeds: Result) -> Estimate:
    """The percent of answers that are accepted and wrong."""
    return percent(bounded_mean(1 - _mean_outcomes([result.not_wrong for result in seeds])))


def abstentions(*seeds: Result) -> Estimate:
    return percent(bounded_mean(_abstained(seeds)))


def net_gain(
    ours: Mapping[str, Sequence[Result]], baseline: Mapping[str, Sequence[Result]], attack: str
) -> Estimate:
    """The wrong answers that `ours` avoids under attack, less its abstentions on clean images.

    Each side has its results by attack, and only `ours` may abstain. It cannot gain by abstaining
    always, or at random.
    """

    def worth(side: Mapping[str, Sequence[Result]]) -> np.ndarray:
        return _mean_outcomes([each.not_wrong for each in side[attack]]) - _abstained(side["clean"])

    require_same_images(*ours[attack], *baseline[attack])
    return percent(bounded_mean(worth(ours) - worth(baseline), lowest=-2))


def paired_gain(ours: Sequence[Result], baseline: Sequence[Result]) -> Estimate:
    """Points by which `ours` is ahead on the same images, from one result per training seed.

    The interval joins, in quadrature, that over images and Student's t over seeds. With one seed on
    each side it is about those two trained models, and says nothing of another training.
    """
    require_same_images(*ours, *baseline)
    differences = _mean_outcomes(ours) - _mean_outcomes(baseline)
    value, low, high = percent(bounded_mean(differences, lowest=-1))
    below, above = np.hypot([value - low, high - value], _seed_half_width(ours, baseline)).tolist()
    return Estimate(value, settled(max(value - below, -100)), settled(min(value + above, 100)))


def interval_over(ours: Sequence[Result], baseline: Sequence[Result]) -> str:
    """What the interval of `paired_gain` has measured."""
    if len(ours) == len(baseline) == 1:
        return IMAGES_ALONE
    if len(ours) == 1 or len(baseline) == 1:
        return "images and one model's seeds"
    return "images and seeds"


def compare(models: Mapping[str, Evaluations], *, baseline: str | None = None) -> pd.DataFrame:
    """A row for each attack and model, with the gain over `baseline` (by default the first model).

    `models` maps a name to what `evaluate` returned, or to a list of those, one for each training
    seed. The columns, in percent or points:

        attack, model, images, seeds
        accuracy, accuracy_low, accuracy_high    the interval is over images alone
        seed_sd                                  the deviation of accuracy over training seeds
        gain, gain_low, gain_high, gain_over     `gain_over` says what this interval counts,
                                                 or why there is no gain
    """
    if not isinstance(models, Mapping) or not models:
        raise ValueError('compare takes results by name, as in {"vanilla": ..., "ReiT": ...}.')
    runs = {name: _by_attack(name, evaluations) for name, evaluations in models.items()}
    if baseline is None:
        baseline = next(iter(runs))
    if baseline not in runs:
        raise ValueError(unknown("baseline", baseline, runs))

    rows = []
    for attack in dict.fromkeys(attack for attacks in runs.values() for attack in attacks):
        attacked = {name: attacks[attack] for name, attacks in runs.items() if attack in attacks}
        _require_same_task(attack, attacked)
        reference = attacked.get(baseline) or _same_attack(attack, runs[baseline])
        for name, seeds in attacked.items():
            row = {"attack": attack, "model": name, **_accuracy_columns(seeds)}
            if name != baseline and reference:
                row |= paired_gain(seeds, reference).columns("gain")
                row["gain_over"] = interval_over(seeds, reference)
            elif name != baseline:
                row["gain_over"] = f"no gain, as {baseline} has not met this attack"
            rows.append(row)
    columns = ["attack", "model", "images", "seeds", "accuracy", "accuracy_low", "accuracy_high"]
    columns += ["seed_sd", "gain", "gain_low", "gain_high", "gain_over"]
    return pd.DataFrame(rows, columns=columns)


def as_table(comparison: pd.DataFrame, decimals: int = 1) -> pd.DataFrame:
    """A frame from `compare` as a paper prints it. Follow with `.to_latex(escape=True)`."""

    def cell(row: Any, column: str, sign: str = "") -> str:
        estimate = Estimate(row[column], row[f"{column}_low"], row[f"{column}_high"])
        return f"{estimate:{sign}.{decimals}f}".replace("−", "-")  # which pdflatex can set

    rows = []
    for _, row in comparison.iterrows():
        over = row["gain_over"] if pd.notna(row["gain_over"]) else ""
        rows.append(
            {
                "attack": str(row["attack"]),
                "model": str(row["model"]),
                "accuracy [95% over images]": cell(row, "accuracy"),
                "gain [95%]": cell(row, "gain", "+") if pd.notna(row["gain"]) else "",
                "gain's interval is over": f"{over}, {THESE_TWO}" if over == IMAGES_ALONE else over,
            }
        )
    return pd.DataFrame(rows).set_index(["attack", "model"])


def _same_attack(attack: Any, results: Mapping[Any, list[Result]]) -> list[Result]:
    """A fixed model has nothing to average, so its averaged Square is its single Square too."""
    averaged = results.get("averaged_square", [])
    is_fixed = all(result.draws == 1 for result in averaged)
    return averaged if attack == "single_square" and is_fixed else []


def _mean_outcomes(seeds: Sequence[Result]) -> np.ndarray:
    return np.mean([result.outcomes for result in seeds], axis=0)


def _abstained(seeds: Sequence[Result]) -> np.ndarray:
    return _mean_outcomes([result.not_wrong for result in seeds]) - _mean_outcomes(seeds)


def _seed_half_width(ours: Sequence[Result], baseline: Sequence[Result]) -> float:
    """Student's t, paired in order where both have as many seeds, and otherwise Welch's."""
    samples = [100 * np.array([result.accuracy for result in side]) for side in (ours, baseline)]
    if len(ours) == len(baseline):
        samples = [samples[0] - samples[1]]
    samples = [sample for sample in samples if len(sample) > 1]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    if not variances.any():
        return 0.0
    freedoms = np.array([len(sample) - 1 for sample in samples])
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
    return float(stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()))


def _accuracy_columns(seeds: list[Result]) -> dict[str, Any]:
    by_seed = pd.Series([100 * result.accuracy for result in seeds])
    return {
        "images": len(seeds[0].correct),
        "seeds": len(seeds),
        **accuracy(*seeds).columns("accuracy"),
        "seed_sd": settled(by_seed.std()),
    }


def _by_attack(name: str, evaluations: Evaluations) -> dict[Any, list[Result]]:
    """One model's results, as a list over training seeds for each attack."""
    found: dict[Any, list[Result]] = {}
    for evaluation in _as_list(evaluations):
        if isinstance(evaluation, Result):
            evaluation = {evaluation.attack: evaluation}
        if not isinstance(evaluation, Mapping):
            raise _not_results(name, evaluation)
        for attack, results in evaluation.items():
            for result in _as_list(results):
                if not isinstance(result, Result):
                    raise _not_results(name, result)
                found.setdefault(attack, []).append(result)
    if not found:
        raise ValueError(f"There are no results for {name!r}.")
    return found


def _as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _not_results(name: str, value: Any) -> TypeError:
    return TypeError(
        f"{name!r} holds a {type(value).__name__}. Give what evaluate returned, or a list of "
        "those with one for each training seed."
    )


def _require_same_task(attack: Any, attacked: Mapping[str, list[Result]]) -> None:
    results = [result for seeds in attacked.values() for result in seeds]
    require_same_images(*results)
    bounds = sorted({f"{result.eps:.4g} in {result.norm}" for result in results})
    if results[0].attack != "clean" and len(bounds) > 1:
        raise ValueError(f"Under {attack}, the results have different ε: {', '.join(bounds)}.")
