"""An audit's findings in plain words. Every word follows from a number or its 95% interval."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reit_audit.comparison import accuracy, paired_gain
from reit_audit.results import Estimate, Result, bootstrap, paired_difference
from reit_audit.verdicts import smallest_resolved

# From the weakest to the strongest.
ATTACKERS = {
    "square": "a standard query attack (stock Square)",
    "query_adaptive": "an adaptive query attack",
    "adaptive": "an attacker who has the weights",
}
MUCH_LESS = 0.5  # of the gain under stock Square
_SQUARE = "stock Square, which sees only the model's outputs"
_ADAPTIVE = "an adaptive attack with as many queries, which allows for noise and misleading scores"
_NO_EFFECT, _NO_LEAD = "makes no clear difference", "is not clearly better or worse"


@dataclass(frozen=True)
class Contest:
    """A defence, called `name`, against a baseline on the same images.

    Each side has a result for each training seed, by attack. `one_seed_allowance` widens the
    intervals where there is one seed, as in `paired_gain`.
    """

    name: str
    ours: Mapping[str, Sequence[Result]]
    baseline: Mapping[str, Sequence[Result]]
    one_seed_allowance: float = 0.0

    def gain(self, attack: str) -> Estimate:
        sides = self.ours[attack], self.baseline[attack]
        return paired_gain(*sides, one_seed_allowance=self.one_seed_allowance)

    def share_left(self, attack: str) -> float | None:
        """What is left of a clear gain under stock Square, if there is one and it has shrunk."""
        first, left = self.gain("square"), self.gain(attack)
        if first.low > 0 and left.value < first.value:
            return max(left.value, 0) / first.value
        return None

    def headline(self) -> str:
        """Whether the defence helps, and against whom."""
        effects = self._effects("helps", "lowers accuracy", _NO_EFFECT)
        for attack, effect in effects.items():
            if effect == "helps" and (self.share_left(attack) or 1) < MUCH_LESS:
                effects[attack] = "helps much less"
        return f"{self.name} {_clauses(effects)}."

    def gains(self) -> str:
        """The gain under stock Square, and what the adaptive attackers leave of it."""
        return (
            f"Under {_SQUARE}, accuracy goes {self._change('square')}. Under {_ADAPTIVE}, it goes "
            f"{self._change('query_adaptive')}{self._share('query_adaptive')}. Against an attacker "
            f"who has the weights, it goes {self._change('adaptive')}{self._share('adaptive')}."
        )

    def gains_in_brief(self) -> str:
        """The same in one sentence, without the accuracies."""
        square, queried, worst = (points(self.gain(attack)) for attack in ATTACKERS)
        shares = [self.share_left(attack) for attack in ("query_adaptive", "adaptive")]
        queried_left, worst_left = (f" ({s:.0%} of the first)" if s else "" for s in shares)
        return (
            f"It changes accuracy by {square} under stock Square, by {queried}{queried_left} when "
            f"an attacker with as many queries allows for the noise, and by {worst}{worst_left} "
            "against one who has the weights."
        )

    def clean_cost(self) -> str:
        effect = "has a cost" if self.gain("clean").high < 0 else "has no clear cost"
        return f"{self.name} {effect} on clean images, where accuracy goes {self._change('clean')}."

    def over_noise(self) -> str:
        """For a contest whose baseline is pixel noise."""
        clauses = _clauses(self._effects("does better", "does worse", _NO_LEAD))
        return f"Compared with plain pixel noise of the same cost on clean images, it {clauses}."

    def limits(self) -> str:
        """What a run of this size could have missed."""
        images = len(self.ours["adaptive"][0].correct)
        # Where few images differ, the bootstrap's interval is too narrow to go by.
        unseen = 100 * bootstrap([0] * images).high
        resolved = [smallest_resolved(self.gain(name)) for name in ("query_adaptive", "adaptive")]
        missed = min(max(unseen, *resolved), 100)
        return (
            f"Brackets are 95% intervals. With {images:,} images, this run could have missed a "
            f"gain or a loss of up to {missed:.0f} points, and a stronger attack could remove a "
            "gain that it found."
        )

    def _change(self, attack: str) -> str:
        before, after = (accuracy(*side[attack]).value for side in (self.baseline, self.ours))
        return f"from {before:.1f}% to {after:.1f}%, or {points(self.gain(attack))}"

    def _share(self, attack: str) -> str:
        share = self.share_left(attack)
        return f", which is {share:.0%} of the gain under stock Square" if share else ""

    def _effects(self, above: str, below: str, unclear: str) -> dict[str, str]:
        """For each attacker, the words for an interval above 0, below it, or across it."""
        gains = {attack: self.gain(attack) for attack in ATTACKERS if attack in self.ours}
        return {
            attack: above if gain.low > 0 else below if gain.high < 0 else unclear
            for attack, gain in gains.items()
        }


def without_baseline(results: Mapping[str, Result]) -> list[str]:
    """What can be said of one model by itself."""
    clean, square, queried, worst = (accuracy(results[name]) for name in ("clean", *ATTACKERS))
    sentences = [
        f"The model is right on {clean.value:.1f}% of clean images, and on {worst.value:.1f}% "
        "against an attacker who has the weights.",
        f"It keeps {square.value:.1f}% under {_SQUARE}, and {queried.value:.1f}% under "
        f"{_ADAPTIVE}.",
    ]
    if paired_difference(results["square"], results["query_adaptive"]).low > 0:
        excess = square.value - queried.value
        sentences[-1] += f" So stock Square overstates its accuracy by {excess:.1f} points."
    return [
        *sentences,
        f"With {len(results['clean'].correct):,} images, the accuracy against the attacker with "
        f"the weights could lie anywhere from {worst.low:.0f}% to {worst.high:.0f}%, and a "
        "stronger attack could lower it.",
        "To learn whether the defence helps, what it costs and whether it beats pixel noise, give "
        "the model without the defence as the baseline.",
    ]


def signed(value: float) -> str:
    return f"{value:+z.1f}".replace("-", "−")


def points(gain: Estimate) -> str:
    return "{} points [{}, {}]".format(*map(signed, gain))


def _clauses(effects: Mapping[str, str]) -> str:
    """As in "helps against A and B, but lowers accuracy against C"."""
    clauses = []
    for effect in dict.fromkeys(effects.values()):
        names = [ATTACKERS[attack] for attack in effects if effects[attack] == effect]
        is_denial = effect in (_NO_EFFECT, _NO_LEAD)
        if len(names) == len(ATTACKERS):
            names = ["any of the three attackers" if is_denial else "all three attackers"]
        clauses.append(f"{effect} against {(' or ' if is_denial else ' and ').join(names)}")
    *first, last = clauses
    return f"{', '.join(first)}, but {last}" if first else last
