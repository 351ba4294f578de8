"""Findings in plain words. Every word follows from a number or its 95% interval."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from reit_audit.attacks.table import ATTACKS
from reit_audit.comparison import accuracy, paired_gain
from reit_audit.results import AHEAD, BEHIND, UNCLEAR, Estimate, Result, number, points
from reit_audit.verdicts import is_mostly_lost, share_left, smallest_resolved

# As a sentence names them.
NAMES = {"square": "stock Square"} | {
    name: f"the {ATTACKS[name].label}" for name in ("label_adaptive", "query_adaptive", "adaptive")
}
ATTACKERS = ("square", "query_adaptive", "adaptive")  # of every audit, from the weakest up

_NO_DIFFERENCE = "shows no statistically significant difference"
STANDINGS = {AHEAD: "is ahead of", BEHIND: "is behind", UNCLEAR: f"{_NO_DIFFERENCE} from"}
_TIE = f"{_NO_DIFFERENCE} under"
_EFFECTS = {AHEAD: "helps against", BEHIND: "lowers accuracy under", UNCLEAR: _TIE}
_OVER_NOISE = {AHEAD: "does better under", BEHIND: "does worse under", UNCLEAR: _TIE}
_CHANGES = {
    AHEAD: "a statistically significant gain",
    BEHIND: "a statistically significant loss",
    UNCLEAR: "not statistically significant",
}
Side = Mapping[str, Sequence[Result]]  # by attack, a result for each training seed


@dataclass(frozen=True)
class Contest:
    """A defence, called `name`, against a baseline on the same images."""

    name: str
    ours: Side
    baseline: Side

    def gain(self, attack: str) -> Estimate:
        return paired_gain(self.ours[attack], self.baseline[attack])

    def share_left(self, attack: str) -> float | None:
        """Of the gain under stock Square, if what is left is statistically significant."""
        gain = self.gain(attack)
        return share_left(gain, self.gain("square")) if gain.standing == AHEAD else None

    def headline(self) -> str:
        """Whether the defence helps, and against whom."""
        gains, effects = self._gains(), {}
        for attack, gain in gains.items():
            has_shrunk = gain.standing == AHEAD and is_mostly_lost(gain, gains["square"])
            effect = "helps much less against" if has_shrunk else _EFFECTS[gain.standing]
            effects[NAMES[attack]] = effect
        headline = f"{self.name} {clauses(effects)}."
        square, adaptive = gains["square"], gains["query_adaptive"]
        if is_mostly_lost(adaptive, square) and adaptive.high < square.low:
            headline += " So most of the gain under stock Square is a failure of that attack."
        return headline

    def line(self, attack: str) -> str:
        """What the defence changes under one attack, or on "clean" images."""
        before, after = (accuracy(*side[attack]).value for side in (self.baseline, self.ours))
        gain = self.gain(attack)
        line = (
            f"{_heading(attack)}: accuracy goes from {number(before)}% to {number(after)}%. That "
            f"is {points(gain)}, which is {_CHANGES[gain.standing]}."
        )
        if attack != "clean" and (share := self.share_left(attack)):
            line += f" It is {share:.0%} of the gain under stock Square."
        return line

    def gains_in_brief(self) -> str:
        gains = (f"{points(gain)} under {NAMES[attack]}" for attack, gain in self._gains().items())
        return f"{self.name} changes accuracy by {listed(gains)}."

    def is_hollow_lead(self, attack: str, control: Side) -> bool:
        """Whether the defence is ahead of a control that itself does no better than no defence."""
        lead = replace(self, baseline=control).gain(attack)
        return lead.standing == AHEAD and replace(self, ours=control).gain(attack).value <= 0

    def over_control(self, noise: Side) -> str:
        """The defence against the baseline with pixel `noise`."""
        leads = replace(self, baseline=noise)._gains()
        useless = [NAMES[attack] for attack in leads if self.is_hollow_lead(attack, noise)]
        effects = {
            NAMES[attack]: _OVER_NOISE[lead.standing]
            for attack, lead in leads.items()
            if NAMES[attack] not in useless
        }
        sentences, subject = [], self.name.replace("The ", "the ", 1)
        if effects:
            sentences.append(
                f"Compared with pixel noise that costs as much on clean images, {subject} "
                f"{clauses(effects)}."
            )
        if useless:
            sentences.append(
                f"Pixel noise does no better than no defence under {listed(useless, 'or')}, so "
                "beating it there shows nothing."
            )
        return " ".join(sentences)

    def limits(self) -> str:
        """What a run of this size could have missed."""
        images = len(self.ours["adaptive"][0].correct)
        resolved = [smallest_resolved(self.gain(name)) for name in ("query_adaptive", "adaptive")]
        return (
            f"Brackets are 95% intervals for these two models. With {images:,} images, this run "
            f"could have missed a gain or a loss of up to {min(max(resolved), 100):.0f} points, "
            "and a stronger attack could remove a gain that it found."
        )

    def _gains(self) -> dict[str, Estimate]:
        return {a: self.gain(a) for a in NAMES if a in self.ours and a in self.baseline}


def alone(results: Mapping[str, Result]) -> tuple[str, list[str], list[str]]:
    """What can be said of one model by itself: a headline, a line for each attack, and limits."""
    found = {name: accuracy(results[name]) for name in ("clean", *NAMES) if name in results}
    headline = (
        f"The model is right on {number(found['clean'].value)}% of clean images, and on "
        f"{number(found['adaptive'].value)}% under {NAMES['adaptive']}."
    )
    excess = paired_gain([results["square"]], [results["query_adaptive"]])
    if excess.standing == AHEAD:
        headline += f" Stock Square overstates its accuracy by {number(excess.value)} points."
    lines = [f"{_heading(name)}: {each:.1f}.".replace(" [", "% [") for name, each in found.items()]
    limits = [
        f"Brackets are 95% intervals from {len(results['clean'].correct):,} images. A stronger "
        "attack could lower any of these accuracies.",
        "To learn whether the defence helps, what it costs and whether it beats pixel noise, give "
        "the model without the defence as the baseline.",
    ]
    return headline, lines, limits


def clauses(phrases: Mapping[str, str]) -> str:
    """From a phrase for each name: "helps against A and B, but lowers accuracy under C"."""
    parts = []
    for phrase in dict.fromkeys(phrases.values()):
        names = [name for name in phrases if phrases[name] == phrase]
        parts.append(f"{phrase} {listed(names, 'or' if _NO_DIFFERENCE in phrase else 'and')}")
    *first, last = parts
    return f"{', '.join(first)}, but {last}" if first else last


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    words = list(words)
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if words[1:] else "".join(words)


def _heading(attack: str) -> str:
    if attack in ("clean", "square"):
        return "No attack" if attack == "clean" else "Stock Square"
    return f"{NAMES[attack].capitalize()} (`{attack}`)"
