"""Findings in plain words. Every word follows from a number or its 95% interval."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from reit_audit.attacks.table import ATTACKS
from reit_audit.comparison import abstentions, accuracy, net_gain, paired_gain, wrong_answers
from reit_audit.results import AHEAD, BEHIND, UNCLEAR, Estimate, Result, number, points
from reit_audit.verdicts import is_mostly_lost, share_left, smallest_resolved

# As a sentence names them.
NAMES = {"square": "stock Square"} | {
    name: f"the {ATTACKS[name].label}" for name in ("label_adaptive", "query_adaptive", "adaptive")
}
ATTACKERS = ("square", "query_adaptive", "adaptive")  # of every audit, from the weakest up
NET_GAIN = (
    "The net gain is the share of wrong answers that the defence avoids under attack, minus the "
    "share of clean images on which it abstains."
)

_NO_DIFFERENCE = "shows no statistically significant difference"
STANDINGS = {AHEAD: "is ahead of", BEHIND: "is behind", UNCLEAR: f"{_NO_DIFFERENCE} from"}
_TIE = f"{_NO_DIFFERENCE} under"
_EFFECTS = {AHEAD: "helps against", BEHIND: "lowers accuracy under", UNCLEAR: _TIE}
_NET_EFFECTS = _EFFECTS | {BEHIND: "costs more answers than it saves under"}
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

    @property
    def abstains(self) -> bool:
        return any(runs[0].abstained is not None for runs in self.ours.values())

    def gain(self, attack: str) -> Estimate:
        if self.abstains and attack != "clean":
            return net_gain(self.ours, self.baseline, attack)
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
            effect = (_NET_EFFECTS if self.abstains else _EFFECTS)[gain.standing]
            effects[NAMES[attack]] = "helps much less against" if has_shrunk else effect
        headline = f"{self.name} {clauses(effects)}."
        square, adaptive = gains["square"], gains["query_adaptive"]
        if is_mostly_lost(adaptive, square) and adaptive.high < square.low:
            headline += " So most of the gain under stock Square is a failure of that attack."
        return headline

    def line(self, attack: str, label: str = "") -> str:
        """What the defence changes under one attack, or on "clean" images."""
        is_net, gain = self.abstains and attack != "clean", self.gain(attack)
        measure = wrong_answers if is_net else accuracy
        before, after = (
            number(measure(*side[attack]).value) for side in (self.baseline, self.ours)
        )
        change = "wrong answers go" if is_net else "accuracy goes"
        line = f"{_heading(attack, label)}: {change} from {before}% to {after}%"
        if self.abstains:
            line += f", and the defence abstains on {abstentions(*self.ours[attack]).value:.1f}%"
        line += ". The net gain is" if is_net else ". That is"
        line += f" {points(gain)}, which is {_CHANGES[gain.standing]}."
        if attack in NAMES and (share := self.share_left(attack)):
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


def alone(
    results: Mapping[str, Result], labels: Mapping[str, str]
) -> tuple[str, list[str], list[str]]:
    """What can be said of one model by itself: a headline, a line for each attack, and limits."""
    clean, worst = results["clean"], results["adaptive"]
    headline = f"The model is right on {number(100 * clean.accuracy)}% of clean images, and "
    if worst.abstained is None:
        headline += f"on {number(100 * worst.accuracy)}% under {NAMES['adaptive']}."
    else:
        headline += f"abstains on {clean.abstention:.1%}. Under {NAMES['adaptive']}, "
        headline += f"it gives a wrong answer on {worst.error:.1%}."
    excess = paired_gain([results["square"].not_wrong], [results["query_adaptive"].not_wrong])
    if excess.standing == AHEAD:
        headline += f" Stock Square overstates its accuracy by {number(excess.value)} points."
    lines = [f"{_heading(name, labels[name])}: {_shares(results[name])}." for name in results]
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


def radius(eps: float, norm: str) -> str:
    """A bound as papers write it: "8/255 in L∞", "0.3 in L∞" or "0.5 in L2"."""
    in_levels = norm == "Linf" and len(f"{255 * eps:.6g}/255") < len(f"{eps:.6g}")
    size = f"{255 * eps:.6g}/255" if in_levels else f"{eps:.6g}"
    return f"{size} in {'L∞' if norm == 'Linf' else norm}"


def how_it_was_measured(
    results: Mapping[str, Result],
    queries: int,
    steps: int,
    transfers: bool,
    noise: float | None,
    on_the_same_images: bool,
) -> list[str]:
    """The audit's method, from the defended model's results."""
    adaptive = results["adaptive"]
    sentences = [
        f"An attacker may change an image by {radius(adaptive.eps, adaptive.norm)}. Pixels run "
        "from 0 to 1.",
        "Stock Square (`square`) is the attack as published. It repaints random squares, keeps "
        f"those that lower the right class's score, and has {queries:,} queries an image.",
        "The adaptive black-box attack (`query_adaptive`) takes, for each image, the worst of "
        "several attacks that see only the logits. Each attacks the images that are not yet "
        f"broken, with {queries:,} queries for an image. Its queries may go beyond ε, but "
        "the image that it returns does not.",
        f"The adaptive white-box attack (`adaptive`) also follows gradients, for {steps} steps"
        f"{' and through the baseline too' * transfers}. It takes the worst of every attack that "
        "stays within ε.",
        "An accuracy is an upper bound: it says what these attackers failed to do. The intervals "
        "count the choice of images, and not how another training of the models would differ.",
    ]
    if "label_adaptive" in results:
        sentences.insert(
            2,
            "The adaptive label-only attack (`label_adaptive`) sees only the predicted class, and "
            f"has {queries:,} queries.",
        )
    if adaptive.abstained is not None:
        sentences.append("The attacks aim at an answer that is accepted and wrong.")
    if adaptive.draws > 1:
        sentences.append(
            f"The defended model is random, so each image is scored on {adaptive.draws} fresh "
            f"draws. After the white-box attack, {adaptive.not_wrong.persistent_accuracy:.1%} of "
            "the images are wrong on none of them. That is what remains if an attacker may try "
            "that many times."
        )
    if adaptive.checks:
        passed = sum(check["passed"] for check in adaptive.checks)
        sentences.append(
            f"On the defended model, {passed} of {len(adaptive.checks)} checks of the attacks "
            "passed. One of them, for example, is that twice as many steps change little."
        )
    if noise is not None:
        where = "the clean images of this audit" if on_the_same_images else "other images"
        sentences.append(
            f"Pixel noise is the baseline with Gaussian noise on its input, of standard deviation "
            f"{255 * noise:.3g}/255. That size was set on {where}, so that two draws disagree as "
            "often as the defence's do, and so that it gives up any clean accuracy that the "
            "defence clearly loses."
        )
    return sentences


def _shares(result: Result) -> str:
    shares = {"right": accuracy, "abstained": abstentions, "wrong": wrong_answers}
    shown = {word: f"{share(result):.1f}".replace(" [", "% [") for word, share in shares.items()}
    if result.abstained is None:
        return shown["right"]
    return listed(f"{text} {word}" for word, text in shown.items())


def _heading(attack: str, label: str) -> str:
    if attack in ("clean", "square"):
        return "No attack" if attack == "clean" else "Stock Square"
    return f"{NAMES[attack].capitalize()} (`{attack}`)" if attack in NAMES else label
