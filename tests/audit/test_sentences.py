"""Generated sentences say what their numbers say."""

import re
from collections import defaultdict

import pytest

from reit_audit import Result
from reit_audit.auditing.sentences import Contest, alone
from reit_study.report.gains import Gains

ALL = "stock Square, the adaptive black-box attack {} the adaptive white-box attack"


def side(*gains):
    """Under each attack, a model that is right on this many more of 100 images than 40."""
    attacks = ("clean", "square", "query_adaptive", "adaptive")
    return {
        attack: [Result(attack, 0.1, {}, 1, [1] * (40 + gain) + [0] * (60 - gain))]
        for attack, gain in zip(attacks, gains, strict=True)
    }


def contest(*gains):
    return Contest("It", side(*gains), side(0, 0, 0, 0))


@pytest.mark.parametrize(
    ("gains", "words"),
    [
        ((20, 20, 20), f"It helps against {ALL.format('and')}."),
        (
            (0, 1, -1),
            f"It shows no statistically significant difference under {ALL.format('or')}.",
        ),
        ((-20, -20, -20), f"It lowers accuracy under {ALL.format('and')}."),
        ((20, 20, 1), "It helps against stock Square and the [^,]+, but shows no [^.]+ attack."),
        ((20, 0, -20), "It helps against stock Square, shows no [^,]+, but lowers accuracy .*"),
        (
            (40, 10, 0),
            ".*, helps much less against the adaptive black-box .* failure of that attack.",
        ),
    ],
)
def test_the_headline_follows_the_intervals(gains, words):
    assert re.fullmatch(words, contest(0, *gains).headline())


def test_a_line_calls_a_loss_a_loss_and_gives_a_share_of_a_significant_gain_only():
    lines = contest(-20, 40, 10, 2).line
    assert re.match(
        r"No attack.* 40.0% to 20.0%.* −20.0 points .* significant loss", lines("clean")
    )
    assert lines("query_adaptive").endswith("It is 25% of the gain under stock Square.")
    assert lines("adaptive").endswith("which is not statistically significant.")
    # That no image of 100 differs rules out only a share above 1 − 0.025^(1/100) = 3.6%.
    assert "up to 5 points" in contest(0, 0, 0, 0).limits()


def test_noise_that_does_not_help_is_no_yardstick():
    harmful = contest(0, 0, 0, 0).over_control(side(0, -30, -30, -30))
    assert harmful.startswith(
        f"Pixel noise does no better than no defence under {ALL.format('or')}"
    )
    mixed = contest(0, 40, 0, 0).over_control(side(0, 20, 20, -30))
    assert "does better under stock Square, but does worse under the adaptive black-box" in mixed
    assert "no defence under the adaptive white-box attack, so" in mixed


def test_one_model_alone_is_told_when_square_overstates_it():
    def told(*gains):
        return alone({attack: seeds[0] for attack, seeds in side(*gains).items()}, defaultdict(str))

    headline, lines, _ = told(60, 30, 0, -10)
    assert headline.endswith("Stock Square overstates its accuracy by 30.0 points.")
    assert lines[0] == "No attack: 100.0% [96.4, 100.0]."
    assert "overstates" not in told(60, 1, 0, -10)[0]


def test_a_summary_follows_the_results():
    def summary(clean, square, draws=1):
        rights = {"clean": (clean, clean - 50), "pgd": (300, 300), "square": (300, square)}
        results = {
            (attack, method): [
                Result(attack, 0.1, {}, draws, [draws] * right + [0] * (1000 - right))
            ]
            for attack, pair in rights.items()
            for method, right in zip(("vanilla", "reit"), pair, strict=True)
        }
        return Gains(results, {"vanilla": "vanilla", "reit": "ReiT"}, 10).summary("reit")

    assert summary(600, 100).startswith(
        "ReiT shows no statistically significant difference from vanilla under PGD-10 (0.0), but "
        "is behind vanilla under stock Square (−20.0). On clean images, ReiT changes accuracy "
        "by −5.0 points"
    )
    assert "ahead of vanilla under stock Square (+20.0). On clean" in summary(600, 500)
    assert "under stock Square may be a failure of that attack" in summary(600, 500, draws=20)
    assert "too little learning" in summary(350, 500)
