"""Outcomes per image, and the intervals that follow from them."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import comb

RESAMPLES = 10_000
UNITS = 10**11  # of an outcome of 1; the sum over 90 million images still fits 64 bits
MARK = 4  # hex digits for each image in `Result.marks`


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def bootstrap(outcomes: ArrayLike, lowest: float = 0.0) -> Estimate:
    """The mean of outcomes in [`lowest`, 1], with a percentile interval over images."""
    # Whole numbers add up to the same sum in any order, and so on any processor.
    units = np.rint(np.asarray(outcomes, float) * UNITS).astype(np.int64)
    values, counts = np.unique(units, return_counts=True)
    n = int(counts.sum())
    mean = settled(int(values @ counts) / n / UNITS)
    if len(values) == 1:
        # Resampling sees no spread, yet up to this share of images could differ unseen.
        unseen = float(1 - 0.025 ** (1 / n))
        return Estimate(mean, mean - unseen * (mean - lowest), mean + unseen * (1 - mean))
    sums = np.random.default_rng(0).multinomial(n, counts / n, RESAMPLES) @ values
    low, high = np.quantile(sums / n / UNITS, [0.025, 0.975])
    return Estimate(mean, settled(low), settled(high))


def settled(value: float) -> float:
    """The value without the rounding errors of its sum, which would decide how −0.05 prints."""
    return round(float(value), 10) + 0.0  # adding 0.0 turns −0.0 into 0.0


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

    @property
    def outcomes(self) -> NDArray[np.float64]:
        return np.array(self.correct) / self.draws

    @property
    def accuracy(self) -> float:
        """Expected accuracy: the mean over images and draws."""
        return sum(self.correct) / (len(self.correct) * self.draws)

    @property
    def estimate(self) -> Estimate:
        return bootstrap(self.outcomes)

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
        return bootstrap(comb(self.correct, count) / comb(self.draws, count))

    def head(self, count: int) -> "Result":
        """The outcomes of the first images only."""
        correct = self.correct[:count]
        marks = self.marks[: MARK * len(correct)]
        unchanged = None if self.unchanged is None else self.unchanged[:count]
        return replace(self, correct=correct, marks=marks, unchanged=unchanged)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON. `Result(**values)` reads them back."""
        return {key: value for key, value in vars(self).items() if key != "adversarial"}


def same_images(*results: Result) -> bool:
    """Whether all are of the same images in the same order.

    A record that has no marks is known by its first image and its length alone.
    """
    outlines = {(len(result.correct), result.data_digest) for result in results}
    return len(outlines) == 1 and len({result.marks for result in results if result.marks}) <= 1


def paired_difference(first: Result, second: Result) -> Estimate:
    """Accuracy of `first` minus that of `second`, image by image."""
    if not same_images(first, second):
        raise ValueError("A paired difference needs the same images in the same order.")
    return bootstrap(first.outcomes - second.outcomes, lowest=-1)
