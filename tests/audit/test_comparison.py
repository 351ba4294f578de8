"""Comparisons against SciPy's tests, and the verdict rule case by case."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from reit_audit.comparison import as_table, compare, paired_gain
from reit_audit.results import Estimate, Result, paired_difference
from reit_audit.verdicts import NO_GAIN, judge, limits, smallest_resolved


def run(share, count=10_000, attack="pgd", eps=0.03, digest=""):
    correct = (np.arange(count) < round(share * count)).astype(int).tolist()
    return Result(attack, eps, {}, 1, correct, data_digest=digest)


def runs(*shares, **options):
    return [run(share, **options) for share in shares]


def test_one_seed_gives_the_paired_interval_and_says_that_it_is_over_images():
    plain = {"clean": run(0.9, attack="clean"), "pgd": run(0.4)}
    ours = {"clean": run(0.88, attack="clean"), "pgd": run(0.43), "square": run(0.6)}
    frame = compare({"plain": plain, "ours": ours}).set_index(["attack", "model"])
    row = frame.loc["pgd", "ours"]
    expected = 100 * np.array(paired_difference(ours["pgd"], plain["pgd"]))
    assert [row.gain, row.gain_low, row.gain_high] == pytest.approx(expected)
    exact = 100 * np.array(stats.binomtest(4300, 10_000).proportion_ci())
    assert [row.accuracy_low, row.accuracy_high] == pytest.approx(exact, abs=0.1)
    assert row.gain_over == "images alone"
    assert frame.gain.isna().tolist() == [True, False, True, False, True]
    turned = compare({"plain": plain, "ours": ours}, baseline="ours")
    assert turned.gain.dropna().tolist() == pytest.approx([2, -3])


@pytest.mark.parametrize(
    ("ours", "baseline", "test", "over"),
    [
        ([55, 62, 51], [50, 51, 52], stats.ttest_rel, "images and seeds"),
        (
            [55, 62, 51, 58],
            [45, 50, 54],
            lambda a, b: stats.ttest_ind(a, b, equal_var=False),
            "images and seeds",
        ),
        (
            [55, 62, 51],
            [50],
            lambda a, b: stats.ttest_1samp(np.subtract(a, b), 0),
            "images and one model's seeds",
        ),
    ],
)
def test_with_many_images_the_interval_is_students(ours, baseline, test, over):
    sides = {"baseline": baseline, "ours": ours}
    models = {name: runs(*np.divide(side, 100), count=100_000) for name, side in sides.items()}
    row = compare(models).iloc[1]
    expected = test(ours, baseline).confidence_interval()
    assert [row.gain_low, row.gain_high] == pytest.approx(expected, abs=0.01)
    assert (row.seeds, row.gain_over) == (len(ours), over)
    assert row.seed_sd == pytest.approx(np.std(ours, ddof=1))


def test_no_number_depends_on_the_order_of_a_sum():
    """Gains that lie exactly between two printed values, over shuffled images and seeds."""
    rng = np.random.default_rng(0)
    for net in (-3, 3, -9, 15, 0):  # right answers, of 100 images × 20 draws × 3 seeds
        baseline = rng.integers(8, 13, (3, 100))
        change = rng.integers(-7, 8, (3, 50))
        ours = baseline + np.concatenate([change, -change[::-1]], axis=1)
        ours[0, : abs(net)] += np.sign(net)
        gains = set()
        for _ in range(3):
            seeds, images = rng.permutation(3), rng.permutation(100)
            sides = [side[seeds][:, images].tolist() for side in (ours, baseline)]
            gains.add(paired_gain(*([Result("a", 0, {}, 20, c) for c in side] for side in sides)))
        (gain,) = gains
        assert gain.value == net / 60


def test_every_rival_has_a_gain_or_the_reason_why_not():
    rival = {"single_square": run(0.5), "fgsm": run(0.5)}
    frame = compare({"plain": {"averaged_square": run(0.4)}, "ours": rival}).set_index("attack")
    assert frame.gain["single_square"] == 10
    assert frame.gain_over["fgsm"] == "no gain, as plain has not met this attack"


def test_seeds_may_be_outside_or_inside_the_attacks():
    a, b = runs(0.4, 0.5)
    assert compare({"m": [{"pgd": a}, {"pgd": b}]}).equals(compare({"m": {"pgd": [a, b]}}))


def test_names_stay_text_in_latex():
    table = as_table(compare({"a_b": run(0.4), "50% & more": run(0.43)}))
    latex = table.to_latex(escape=True)
    assert r"a\_b" in latex
    assert (
        r"50\% \& more & 43.0 [42.0, 44.0] & +3.0 [+2.7, +3.4] & images alone, for these two"
        in latex
    )


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (run(0.5, count=100), "same images"),
        (run(0.5, digest="other"), "same images"),
        (run(0.5, eps=0.06), "different ε"),
        (replace(run(0.5), norm="L2"), "0.03 in L2, 0.03 in Linf"),
        ({"pgd": 0.5}, "holds a float"),
        ([], "no results"),
    ],
)
def test_unlike_results_are_not_compared(other, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        compare({"a": run(0.5), "b": other})


def judged(ours, baseline, clean=0.6, **options):
    return judge(ours, baseline, clean=runs(0.9, clean), classes=10, **options)


def test_only_the_claims_own_model_contradicts_it_and_never_on_one_seed():
    level = runs(0.5, 0.5, 0.5)
    assert str(judged(level, level, reported=7)) == "no significant gain"
    assert judged(level, level, reported=7, same_model=True).word == "contradicted"
    assert judged(level[:1], level[:1], reported=7, same_model=True).finding == NO_GAIN
    assert judged(level, level).finding == "inconclusive"


@pytest.mark.parametrize("options", [{}, {"reported": 0.1}, {"reported": 7, "same_model": True}])
def test_a_loss_is_called_a_loss(options):
    assert str(judged(runs(0.3, 0.31), runs(0.5, 0.51), **options)) == "lowers accuracy"


def test_a_gain_under_an_attack_that_is_misled_is_never_supported():
    def twice(share, attack, draws=1, causes=()):
        result = run(share, attack=attack)
        counts = [draws * right for right in result.correct]
        return 2 * [replace(result, draws=draws, correct=counts, causes=list(causes))]

    def said(attack, **ours):
        return str(judged(twice(0.7, attack, **ours), twice(0.5, attack)))

    doubt = "unconfirmed"
    assert said("square", draws=20) == said("onepixel", draws=20) == doubt
    assert said("pgd", causes=["misled"]) == said("adaptive", causes=["failed check"]) == doubt
    assert said("pgd", causes=["other"]) == "supported"
    assert said("square") == said("eot_pgd20", draws=20) == said("mine", draws=20) == "supported"


def test_a_gain_is_mostly_lost_below_half_of_a_significant_gain_under_square():
    def word(under_square):
        return judged(runs(0.55, 0.55), runs(0.5, 0.5), under_square=under_square).word

    assert word(Estimate(11, 9, 13)) == "mostly lost"
    assert word(Estimate(9, 7, 11)) == word(Estimate(11, -1, 23)) == "supported"


def test_a_model_that_has_barely_learned_gets_no_verdict():
    ahead, behind = runs(0.3), runs(0.1)
    assert judged(ahead, behind, clean=0.41).finding == "supported"
    weak = judged(ahead, behind, clean=0.39)
    assert weak.word == "no verdict"
    assert "39.0%" in weak.evidence
    assert judged(behind, ahead, clean=0.39).finding == "lowers accuracy"
    assert judge(ahead, behind, clean=runs(0.6), classes=2).word == "no verdict"


def test_with_one_seed_the_verdict_is_about_those_two_models():
    ours, baseline = runs(0.51), runs(0.5)
    one = judged(ours, baseline)
    assert str(one) == "supported"
    assert "about these trained models alone" in limits([one])
    assert one.over == "images alone"
    assert one.gain == paired_gain(ours, baseline)
    assert "alone" in limits([judged(baseline, ours)])
    assert "alone" in limits([judged(2 * ours, baseline)])
    assert "alone" not in limits([judged(ours, baseline, same_weights=True)])


def test_a_small_run_says_that_it_is_too_small_and_contradicts_nothing():
    small = judged(runs(0.496, 0.495), runs(0.5, 0.5), reported=0.6, same_model=True)
    assert small.gain.low < 0 < small.gain.high < 0.6
    assert str(small) == "no significant gain"
    assert "can reliably show a gain of 0.9 points" in limits([small])  # 2.8 errors of 0.33


def test_the_smallest_resolved_gain_is_detected_four_times_in_five():
    smallest = smallest_resolved(Estimate(0, -1.96, 1.96))
    measured = np.random.default_rng(0).normal(smallest, 1, 100_000)
    assert (measured - 1.96 > 0).mean() == pytest.approx(0.8, abs=0.01)
