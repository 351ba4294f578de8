"""A 95% interval holds the truth 95 times in 100, and is hardly wider than it must be."""

import numpy as np
import pytest
import torch
from helpers import target_of
from scipy import stats
from torch import nn

from reit_audit import Result, evaluate, paired_difference
from reit_audit.examination import _shares_draws
from reit_audit.results import Estimate, bounded_mean, number

# Kinds of image: the share of each, and the chance that our model and the baseline get it right.
POPULATIONS = {
    "nearly always wrong": ([0.03, 0.97], [1, 0], [0, 0]),
    "rare slips": ([0.02, 0.05, 0.93], [0, 0.95, 1], [1, 1, 1]),
    "a small gain from few images": ([0.3, 0.6, 0.07, 0.03], [1, 0, 0.6, 0.7], [1, 0, 0, 1]),
    "two fixed models": ([0.4, 0.2, 0.3, 0.1], [1, 0, 1, 0], [1, 0, 0, 1]),
}
DRAWS = 20


def result(correct, draws=1):
    return Result("clean", 0.0, {}, draws, list(correct))


def experiments(population, images, count):
    """Our model's result and the baseline's, on `count` samples of the images."""
    shares, *sides = map(np.array, POPULATIONS[population])
    rng = np.random.default_rng(0)
    for kinds in rng.choice(len(shares), (count, images), p=shares):
        yield [result(rng.binomial(DRAWS, side[kinds]), DRAWS) for side in sides]


@pytest.mark.parametrize("population", POPULATIONS)
@pytest.mark.parametrize("images", [20, 100, 1000])
def test_accuracies_and_paired_gains_are_covered(population, images):
    shares, ours, baseline = map(np.array, POPULATIONS[population])
    truths = np.array([shares @ ours, shares @ (ours - baseline)])
    found = [(a.estimate, paired_difference(a, b)) for a, b in experiments(population, images, 500)]
    values, lows, highs = np.moveaxis(found, 2, 0)
    assert ((lows <= truths) & (truths <= highs)).mean(0).min() >= 0.93
    if images == 1000:
        assert ((highs - lows).mean(0) < 1.25 * 2 * 1.96 * values.std(0)).all()


@pytest.mark.parametrize(("right", "count"), [(300, 1000), (0, 50), (50, 50), (1, 20), (1, 1)])
def test_a_fixed_model_gets_clopper_and_pearsons_interval(right, count):
    exact = stats.binomtest(right, count).proportion_ci()
    assert result(np.arange(count) < right).interval == pytest.approx(exact, abs=1e-8)


@pytest.mark.parametrize("population", POPULATIONS)
def test_the_closed_form_is_close_to_gaffkes_interval_by_sampling(population):
    ((ours, baseline),) = experiments(population, 100, 1)
    differences = ours.outcomes - baseline.outcomes
    weights = np.random.default_rng(0).dirichlet(np.ones(101), 10_000)
    low = np.quantile(weights @ np.append(differences, -1), 0.025)
    high = np.quantile(weights @ np.append(differences, 1), 0.975)
    assert bounded_mean(differences, -1)[1:] == pytest.approx((low, high), abs=0.05 * (high - low))


def test_pairing_uses_each_image():
    base = np.random.default_rng(0).integers(0, 2, 1000)
    better = np.where(np.arange(1000) < 40, 1, base)
    assert paired_difference(result(better), result(base)).standing == "ahead"
    assert paired_difference(result(base), result(better)).standing == "behind"
    assert paired_difference(result(base), result(base)).standing == "unclear"
    assert result(better).interval[0] < result(base).accuracy
    with pytest.raises(ValueError, match="same images"):
        paired_difference(result(base), result(base[:9]))


def test_nothing_prints_a_negative_zero():
    assert f"{Estimate(-0.04, -1.26, -1e-9):+.1f}" == "0.0 [−1.3, 0.0]"
    assert [number(-0.001, spec) for spec in (".1f", ",.0f", ".0%")] == ["0.0", "0", "0%"]


class Noisy(nn.Module):
    """Class 1 leads by the image's mean, plus noise for the whole call and noise for each image."""

    def __init__(self, shared, own):
        super().__init__()
        self.shared, self.own = shared, own

    def forward(self, x):
        lead = x.mean((1, 2, 3)) + self.shared * torch.randn(()) + self.own * torch.randn(len(x))
        return torch.stack([torch.zeros_like(lead), lead], 1)


@pytest.mark.parametrize(
    ("shared", "own", "found"), [(0, 0, False), (0, 1, False), (1, 0, True), (0.4, 1, True)]
)
def test_a_shared_draw_is_found_even_beside_louder_noise_for_each_image(shared, own, found):
    images = torch.full((4, 1, 2, 2), 0.5)
    assert _shares_draws(target_of(Noisy(shared, own), 256, images), images) == found


def test_images_are_scored_independently_behind_one_draw_for_a_batch():
    images, labels = torch.full((200, 1, 2, 2), 0.5), torch.ones(200).long()
    result = evaluate(Noisy(1, 0), images, labels, attacks="clean", draws=5, progress=False)[
        "clean"
    ]
    truth = stats.norm.cdf(0.5)
    assert result.interval[0] < truth < result.interval[1]
    # With shared draws, these equal images would all have the same count.
    assert np.var(result.correct) == pytest.approx(5 * truth * (1 - truth), rel=0.3)
