"""The rule that turns a paired gain into a verdict. It does not depend on any result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scipy import stats

from reit_audit.comparison import interval_over, paired_gain
from reit_audit.results import Estimate, Result

ONE_SEED_ALLOWANCE = 2.0  # points, for the spread over trainings that one seed cannot show
LEARNED = 1 / 3  # of the way from chance to 100%, in clean accuracy
POWER = 0.8  # a run resolves a gain that it would detect this often

SUPPORTED = "supported"
MOSTLY_LOST = "mostly lost"  # the audit's word for a gain above 0 that has shrunk by over half
INCONCLUSIVE = "inconclusive"
NO_GAIN = "no gain detected on this model"
CONTRADICTED = "contradicted"
NO_VERDICT = "no verdict"

RULE = (
    "The gain is ReiT minus vanilla on the same images. Its 95% interval joins, in quadrature, "
    "a bootstrap over images and Student's t over training seeds "
    f"(with one seed, a fixed {ONE_SEED_ALLOWANCE:g} points). A gain on this model is supported "
    "if the interval lies above 0, and inconclusive if it reaches both 0 and the claimed gain. "
    f'Otherwise the verdict is "{NO_GAIN}": only the model that a claim is about can contradict '
    "it. There is no verdict where a model's clean accuracy is less than a third of the way from "
    "chance to 100%."
)


@dataclass(frozen=True)
class Verdict:
    word: str
    gain: Estimate  # in points
    over: str  # what the gain's interval counts
    too_small: bool  # whether the run could miss a gain of the reported size
    evidence: str  # the numbers and their limits, in sentences

    def __str__(self) -> str:
        return (
            f"{self.word} (too small a run for the reported gain)" if self.too_small else self.word
        )


def gain(reit: Sequence[Result], vanilla: Sequence[Result]) -> Estimate:
    """Points, from one result per training seed. The interval counts images and seeds."""
    return paired_gain(reit, vanilla, one_seed_allowance=ONE_SEED_ALLOWANCE)


def verdict(measured: Estimate, claimed: float = 0.0, *, same_model: bool = False) -> str:
    """The word for a gain. `claimed` is about another model unless `same_model`, or it is 0."""
    if measured.low > 0:
        return SUPPORTED
    if measured.high >= claimed:
        return INCONCLUSIVE
    return CONTRADICTED if same_model or claimed == 0 else NO_GAIN


def has_learned(clean_accuracy: float, classes: int) -> bool:
    """Whether a model with this clean accuracy (0 to 1) can tell anything about a defence."""
    chance = 1 / classes
    return clean_accuracy - chance >= LEARNED * (1 - chance)


def smallest_resolved(measured: Estimate) -> float:
    """The smallest gain that a run with an interval this wide would detect with `POWER`."""
    standard_error = (measured.high - measured.low) / 2 / stats.norm.ppf(0.975)
    return float(standard_error * (stats.norm.ppf(0.975) + stats.norm.ppf(POWER)))


def judge(
    ours: Sequence[Result],
    baseline: Sequence[Result],
    *,
    clean: Iterable[Result],
    classes: int,
    reported: float | None = None,
    same_model: bool = False,
    same_weights: bool = False,
) -> Verdict:
    """The whole rule, from one result per training seed on each side.

    `clean` holds the clean results of all these models. `reported` is a published gain in points,
    and `same_model` says that this run has the model, data and recipe that it was reported for.
    With `same_weights` both sides are one trained model, so nothing is allowed for seeds.
    """
    measured = paired_gain(ours, baseline) if same_weights else gain(ours, baseline)
    over = interval_over(ours, baseline)
    if len(ours) == len(baseline) == 1 and not same_weights:
        over = f"images, with {ONE_SEED_ALLOWANCE:g} points allowed for the one training seed"
    value, low, high = (f"{part:+z.2f}".replace("-", "−") for part in measured)
    evidence = f"The gain is {value} points [{low}, {high}]; the interval is over {over}."

    weakest = min(result.accuracy for result in clean)
    if not has_learned(weakest, classes):
        evidence += (
            f" A model here has barely learned: {weakest:.1%} of clean images, where chance is "
            f"{1 / classes:.1%}."
        )
        return Verdict(NO_VERDICT, measured, over, False, evidence)

    word = verdict(measured, reported or 0.0, same_model=same_model)
    resolved = smallest_resolved(measured)
    too_small = reported is not None and word != SUPPORTED and resolved > abs(reported)
    if too_small:
        evidence += (
            f" This run is too small to resolve the reported {reported:+.2f}: it would detect "
            f"{resolved:.2f} points or more."
        )
        if word == CONTRADICTED:
            word = INCONCLUSIVE
    if reported is not None and not same_model:
        evidence += " The reported gain is another model's, which this run does not test."
    return Verdict(word, measured, over, too_small, evidence)
