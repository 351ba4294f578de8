"""The rule that turns a paired gain into a verdict. It does not depend on any result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scipy import stats

from reit_audit.attacks.table import ATTACKS
from reit_audit.comparison import IMAGES_ALONE, THESE_TWO, interval_over, paired_gain
from reit_audit.results import AHEAD, BEHIND, Estimate, Result, points

LEARNED = 1 / 3  # of the way from chance to 100%, in clean accuracy
POWER = 0.8  # a run resolves a gain that it would detect this often
MUCH_LESS = 0.5  # of the gain under stock Square

SUPPORTED = "supported"
UNCONFIRMED = "unconfirmed"
MOSTLY_LOST = "mostly lost"
DISAPPEARS = "disappears under the adaptive attack"
SHRINKS = "mostly lost under the adaptive attack"
LOWERS = "lowers accuracy"
INCONCLUSIVE = "inconclusive"
NO_GAIN = "no gain detected on this model"
CONTRADICTED = "contradicted"
NO_VERDICT = "no verdict"
_PLAINLY = dict.fromkeys([INCONCLUSIVE, NO_GAIN], "no significant gain")

RULE = (
    "A gain is significant if its 95% interval does not include 0. It is unconfirmed if the attack "
    "is known to overstate the accuracy of such a model."
)


@dataclass(frozen=True)
class Verdict:
    finding: str  # SUPPORTED, LOWERS, ...
    scope: str  # the models that it is about, if one training seed limits it
    gain: Estimate  # in points
    over: str  # what the gain's interval counts
    evidence: str  # the gain, and any reason to doubt it

    @property
    def word(self) -> str:
        """The finding in a few plain words. `limits` says what they can show."""
        return _PLAINLY.get(self.finding, self.finding)

    def __str__(self) -> str:
        return self.word


def limits(verdicts: Iterable[Verdict]) -> str:
    """What the seeds and the images behind these verdicts can show. It goes under their table."""
    verdicts = list(verdicts)
    sizes = sorted({f"{smallest_resolved(each.gain):.1f}" for each in verdicts}, key=float)
    span = f"{sizes[0]} points"
    if len(sizes) > 1:
        span = f"{sizes[0]} to {sizes[-1]} points, depending on the row"
    text = f"These images can reliably show a gain of {span}. A smaller one may be missed."
    if any(each.scope for each in verdicts):
        text += " With one training seed, the verdicts are about these trained models alone."
    return text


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
    adaptive: Estimate | None = None,
    same_model: bool = False,
    same_weights: bool = False,
) -> Verdict:
    """The whole rule, from one result per training seed on each side.

    `clean` holds the clean results of all these models. `reported` is a published gain in points,
    and `same_model` says that this run has the model, data and recipe that it was reported for.
    `under_square` is the gain under stock Square, where `ours` met an adaptive attack, and
    `adaptive` is the gain under the adaptive attack of its kind, where it met a stock one. With
    `same_weights` both sides are one trained model, so the luck of a training plays no part.
    """
    gain, over, scope = paired_gain(ours, baseline), interval_over(ours, baseline), ""
    if not same_weights and 1 in (len(ours), len(baseline)):
        scope = THESE_TWO if over == IMAGES_ALONE else "for these trained models"
    sentences = [f"{points(gain)}."]

    weakest = min(result.accuracy for result in clean)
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
        finding = _settled(gain, adaptive)
    elif gain.standing == AHEAD:
        finding = MOSTLY_LOST if under_square and is_mostly_lost(gain, under_square) else SUPPORTED
    else:
        finding = INCONCLUSIVE
        too_small = reported is not None and smallest_resolved(gain) > abs(reported)
        if reported is not None and gain.high < reported:
            finding = CONTRADICTED if same_model and not scope and not too_small else NO_GAIN
    return Verdict(finding, scope, gain, over, " ".join(sentences))


def _settled(stock: Estimate, adaptive: Estimate | None) -> str:
    """What an adaptive attack has made of a significant gain under a stock attack."""
    if adaptive is None or not (is_mostly_lost(adaptive, stock) and adaptive.high < stock.low):
        return UNCONFIRMED
    return SHRINKS if adaptive.standing == AHEAD else DISAPPEARS


def _is_overstated(result: Result) -> bool:
    """Whether noise misleads this attack, or `evaluate` warned that something else may."""
    attack = ATTACKS.get(result.attack)
    if attack is not None and attack.misleads and result.draws > 1:
        return True
    return result.may_overstate
