"""Outcomes per image, and the intervals that follow from them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, comb

MARK = 4  # hex digits for each image in `Result.marks`
BY_IMAGE = ("correct", "abstained", "unchanged", "adversarial")  # of a `Result`
AHEAD, BEHIND, UNCLEAR = "ahead", "behind", "unclear"


class Cause(StrEnum):
    """Why a result has a warning. Decisions rest on these codes, and never on a warning's words."""

    NOISE = "noise"  # which misleads a stock attack
    MISLED = "misled"  # by the scores, by the loss or by a masked gradient
    FAILED_CHECK = "failed check"
    OTHER = "other"  # nothing that would let an attack overstate the accuracy


class Doubt(NamedTuple):
    cause: Cause
    text: str


class Estimate(NamedTuple):
    """A value and its 95% interval. In an f-string, `{gain:+.1f}` gives "+1.2 [−0.3, +2.7]"."""

    value: float
    low: float
    high: float

    @property
    def standing(self) -> str:
        """For a difference: ahead or behind if it is statistically significant, or else unclear."""
        return AHEAD if self.low > 0 else BEHIND if self.high < 0 else UNCLEAR

    def columns(self, name: str) -> dict[str, float]:
        """As the columns NAME, NAME_low and NAME_high of a table."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        return "{} [{}, {}]".format(*(number(part, spec) for part in self))


def number(value: float, spec: str = ".1f") -> str:
    """As `format`, with a true minus sign, and with no sign before a value that rounds to zero."""
    is_tiny = abs(value) < 1e-4  # such as a relative error, whose digits `settled` would cut
    text = format(value if is_tiny else settled(value), spec)
    return re.sub(r"^[-+](?=[0.]+%?$)", "", text).replace("-", "−")


def points(gain: Estimate, spec: str = "+.1f") -> str:
    """A gain in a sentence, as in "+1.2 points [−0.3, +2.7]"."""
    return format(gain, spec).replace(" [", " points [")


def settled(value: float) -> float:
    """The value without rounding errors, which would let the processor decide how −0.05 prints."""
    return round(float(value), 10) + 0.0  # adding 0.0 turns −0.0 into 0.0


def bounded_mean(outcomes: ArrayLike, lowest: float = 0.0) -> Estimate:
    """The mean of independent outcomes in [`lowest`, 1], with an interval after Gaffke."""
    values = np.asarray(outcomes, float)
    low, high = -_upper_limit(-values, -lowest), _upper_limit(values, 1.0)
    return Estimate(settled(values.mean()), settled(low), settled(high))


def _upper_limit(values: NDArray[np.float64], bound: float) -> float:
    """The 97.5% quantile of the mean under random (Dirichlet) weights, with one more at `bound`.

    That one stands for the images that a sample can miss. The quantile is read from the Beta
    distribution of the same range, mean and variance, so nothing is sampled. On outcomes of 0 and
    1 that is exact, and gives Clopper and Pearson's limit.
    """
    least = values.min()
    if least >= bound:
        return bound
    shares = (np.append(values, bound) - least) / (bound - least)
    mean, variance = shares.mean(), shares.var() / (len(shares) + 1)
    size = mean * (1 - mean) / variance - 1
    return float(least + (bound - least) * betaincinv(mean * size, (1 - mean) * size, 0.975))


@dataclass
class Result:
    """One attack on one model. Accuracies run from 0 to 1."""

    attack: str
    eps: float
    settings: dict[str, Any]
    draws: int  # fresh passes that scored each image; 1 for a fixed model
    correct: list[int] = field(repr=False)  # for each image, how many of them were right
    distance: float = 0.0  # mean L2 norm of the perturbations
    data_digest: str = ""  # of the first image and label
    warnings: list[str] = field(default_factory=list)
    checks: list[dict[str, Any]] = field(default_factory=list, repr=False)
    adversarial: Any = field(default=None, repr=False, compare=False)  # with keep_images=True
    norm: str = "Linf"
    # Mean passes for an image: the attackers' forward "queries" and backward "gradients", then
    # those of the "selection" between attackers, and of the "scoring".
    spent: dict[str, float] = field(default_factory=dict)
    gradient: str | None = None  # for an attack that has the weights: "sound", "zero", ...
    marks: str = field(default="", repr=False)  # of every image and label, against a false pairing
    # For each image, 1 if the attack handed back the clean image. None if that was not recorded.
    unchanged: list[int] | None = field(default=None, repr=False)
    # For a worst case: its attacks in the order of their turns. Each has the "attack", the number
    # of "images" that it met, its "queries" and "gradients" (means over all images), and "left":
    # for each image, the draws that are not wrong after this attack and all before it.
    turns: list[dict[str, Any]] = field(default_factory=list, repr=False)
    causes: list[str] = field(default_factory=list, repr=False)  # a `Cause` for each warning
    # For each image, on how many draws the model abstained. None if it cannot abstain.
    abstained: list[int] | None = field(default=None, repr=False)

    def add_doubts(self, doubts: Iterable[Doubt]) -> None:
        for cause, text in doubts:
            self.causes.append(cause.value)
            self.warnings.append(text)

    @property
    def may_overstate(self) -> bool:
        """Whether something may have kept the attack from its full strength."""
        return any(cause != Cause.OTHER for cause in self.causes)

    @property
    def outcomes(self) -> NDArray[np.float64]:
        return np.array(self.correct) / self.draws

    @property
    def accuracy(self) -> float:
        """Expected accuracy: the mean over images and draws."""
        return sum(self.correct) / (len(self.correct) * self.draws)

    @property
    def abstention(self) -> float:
        """The share of answers that were abstentions."""
        return sum(self.abstained or ()) / (len(self.correct) * self.draws)

    @property
    def error(self) -> float:
        """The share of answers that were accepted and wrong."""
        return settled(1 - self.accuracy - self.abstention)

    @property
    def not_wrong(self) -> "Result":
        """The same with each abstention counted as right, which is what an attack lowers."""
        counts = np.add(self.correct, self.abstained or 0)
        return replace(self, correct=counts.tolist(), abstained=None)

    @property
    def estimate(self) -> Estimate:
        return bounded_mean(self.outcomes)

    @property
    def interval(self) -> tuple[float, float]:
        return self.estimate[1:]

    @property
    def persistent_accuracy(self) -> float:
        """The share of images that are right on every draw."""
        return self.after_resubmissions(self.draws).value

    def after_resubmissions(self, count: int) -> Estimate:
        """Accuracy if the attacker wins by any one miss in `count` tries, up to `draws`."""
        if count < 1 or 1 < self.draws < count:
            raise ValueError(f"{self.draws} draws cannot tell about {count} resubmissions.")
        count = min(count, self.draws)
        return bounded_mean(comb(self.correct, count) / comb(self.draws, count))

    def head(self, count: int) -> "Result":
        """The outcomes of the first images only. `distance` and `spent` stay means over all."""
        by_image = {key: vars(self)[key] for key in BY_IMAGE}
        cut = {key: values[:count] for key, values in by_image.items() if values is not None}
        turns = [turn | {"left": turn["left"][:count]} for turn in self.turns]
        return replace(self, marks=self.marks[: MARK * count], turns=turns, **cut)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON. `Result(**values)` reads them back."""
        return {key: value for key, value in vars(self).items() if key != "adversarial"}


def require_same_images(*results: Result) -> None:
    """A record that has no marks is known by its first image and its length alone."""
    outlines = {(len(result.correct), result.data_digest) for result in results}
    if len(outlines) > 1 or len({result.marks for result in results if result.marks}) > 1:
        counts = ", ".join(dict.fromkeys(f"{len(result.correct):,}" for result in results))
        raise ValueError(
            f"The results of {results[0].attack} must be of the same images in the same order "
            f"(images: {counts}). Result.head(n) cuts a longer one."
        )


def paired_difference(first: Result, second: Result) -> Estimate:
    """Accuracy of `first` minus that of `second`, image by image."""
    require_same_images(first, second)
    return bounded_mean(first.outcomes - second.outcomes, lowest=-1)
