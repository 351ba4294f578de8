"""The rule that turns a paired gain into a verdict. It does not depend on any result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scipy import stats

from reit_audit.attacks.table import ATTACKS
from reit_audit.comparison import IMAGES_ALONE, THESE_TWO, interval_over, paired_gain
from reit_audit.results import AHEAD, BEHIND, Estimate, Result, number, points

LEARNED = 1 / 3  # of the way from chance to 100%, in clean accuracy
POWER = 0.8  # a run resolves a gain that it would detect this often
MUCH_LESS = 0.5  # of the gain under stock Square

SUPPORTED = "supported"
UNCONFIRMED = "unconfirmed"
MOSTLY_LOST = "mostly lost"
LOWERS = "lowers accuracy"
INCONCLUSIVE = "inconclusive"
NO_GAIN = "no gain detected on this model"
CONTRADICTED = "contradicted"
NO_VERDICT = "no verdict"

RULE = (
    "A gain is a method's accuracy minus vanilla's on the same images. It is statistically "
    "significant if its 95% interval does not include 0. A significant gain is called "
    f'"{SUPPORTED}", or "{UNCONFIRMED}" if the attack is known to overstate the accuracy of such '
    f'a model. A significant loss is called "{LOWERS}". Any other result is "{INCONCLUSIVE}", or '
    f"\"{NO_GAIN}\" if the interval ends below the paper's gain. Only the paper's own model and "
    "recipe, with several training seeds, can contradict the paper. With one seed, the interval "
    "and the verdict are about the two models that we trained. If a model has barely learned (on "
    "ten classes, under 40% on clean images), only a significant loss gets a verdict."
)


@dataclass(frozen=True)
class Verdict:
    finding: str  # SUPPORTED, LOWERS, ...
    scope: str  # the models that it is about, if one training seed limits it
    gain: Estimate  # in points
    over: str  # what the gain's interval counts
    too_small: bool  # whether the run could miss a gain of the reported size
    evidence: str  # the numbers and their limits, in sentences

    @property
    def word(self) -> str:
        """The finding with its scope, as in "supported for these two trained models"."""
        if self.finding in (INCONCLUSIVE, NO_GAIN, NO_VERDICT):
            return self.finding
        return f"{self.finding} {self.scope}".strip()

    def __str__(self) -> str:
        """For a table, which may be read without the evidence."""
        if self.finding == UNCONFIRMED:
            return f"{self.word} (the gain may be the attack's failure)"
        if self.too_small:
            return f"{self.word} (the run could miss a gain of the reported size)"
        return self.word


def has_learned(clean_accuracy: float, classes: int) -> bool:
    """Whether a model with this clean accuracy (0 to 1) can tell anything about a defence."""
    chance = 1 / classes
    return clean_accuracy - chance >= LEARNED * (1 - chance)


def smallest_resolved(measured: Estimate) -> float:
    """The smallest gain that a run with an interval this wide would detect with `POWER`."""
    standard_error = (measured.high - measured.low) / 2 / stats.norm.ppf(0.975)
    return float(standard_error * (stats.norm.ppf(0.975) + stats.norm.ppf(POWER)))


def share_left(gain: Estimate, under_square: Estimate) -> float | None:
    """What is left of the gain under stock Square, if that is significant and has shrunk."""
    if under_square.standing == AHEAD and gain.value < under_square.value:
        return max(gain.value, 0) / under_square.value
    return None


def is_mostly_lost(gain: Estimate, under_square: Estimate) -> bool:
    share = share_left(gain, under_square)
    return share is not None and share < MUCH_LESS


def judge(
    ours: Sequence[Result],
    baseline: Sequence[Result],
    *,
    clean: Iterable[Result],
    classes: int,
    reported: float | None = None,
    under_square: Estimate | None = None,
    same_model: bool = False,
    same_weights: bool = False,
) -> Verdict:
    """The whole rule, from one result per training seed on each side.

    `clean` holds the clean results of all these models. `reported` is a published gain in points,
    and `same_model` says that this run has the model, data and recipe that it was reported for.
    `under_square` is the gain under stock Square, where `ours` met an adaptive attack. With
    `same_weights` both sides are one trained model, so the luck of a training plays no part.
    """
    gain, over, scope = paired_gain(ours, baseline), interval_over(ours, baseline), ""
    if not same_weights and 1 in (len(ours), len(baseline)):
        scope = THESE_TWO if over == IMAGES_ALONE else "for these trained models"
        over = f"{over}, {scope}"
    sentences = [f"The gain is {points(gain, '+.2f')}; the interval is over {over}."]

    too_small, weakest = False, min(result.accuracy for result in clean)
    if unlearned := not has_learned(weakest, classes):
        sentences.append(
            f"A model here has barely learned: it is right on {weakest:.1%} of clean images, where "
            f"chance is {1 / classes:.1%}."
        )
    if gain.standing == BEHIND:
        finding = LOWERS
    elif unlearned:
        finding = NO_VERDICT
    elif gain.standing == AHEAD and any(map(_is_overstated, ours)):
        finding = UNCONFIRMED
        sentences.append(
            "This attack can overstate the accuracy of such a model, so only an adaptive attack "
            "can confirm the gain."
        )
    elif gain.standing == AHEAD:
        finding = MOSTLY_LOST if under_square and is_mostly_lost(gain, under_square) else SUPPORTED
    else:
        finding, resolved = INCONCLUSIVE, smallest_resolved(gain)
        too_small = reported is not None and resolved > abs(reported)
        if too_small:
            sentences.append(
                f"This run is too small to detect the reported {number(reported or 0, '+.2f')}: it "
                f"would reliably detect only {resolved:.2f} points or more."
            )
        if reported is not None and gain.high < reported:
            finding = CONTRADICTED if same_model and not scope and not too_small else NO_GAIN
    if reported is not None and not same_model:
        sentences.append(
            "This run differs from the paper's in its model, data or training, so it cannot "
            "contradict the reported gain."
        )
    return Verdict(finding, scope, gain, over, too_small, " ".join(sentences))


def _is_overstated(result: Result) -> bool:
    """Whether noise misleads this attack, or `evaluate` warned that something else may."""
    attack = ATTACKS.get(result.attack)
    if attack is not None and attack.misleads and result.draws > 1:
        return True
    return any("overstate" in warning for warning in result.warnings)
