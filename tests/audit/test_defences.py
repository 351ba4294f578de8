"""Each defence against its formula, and the matching of strengths against a closed form."""

import copy
from functools import partial

import pytest
import torch
from scipy import optimize, stats
from torch import nn

from reit_audit.defences import (
    AAA,
    FeatureNoise,
    LogitNoise,
    PixelNoise,
    ResizeAndPad,
    disagreement,
    error_rate,
    match_strength,
)


@pytest.mark.parametrize("defence", [PixelNoise, LogitNoise])
def test_noise_is_gaussian_and_drawn_for_each_image(defence):
    x = torch.ones(1000, 1, 2, 2)
    noise = (defence(nn.Flatten(), 0.3)(x) - 1) / 0.3
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert torch.allclose(noise.T.cov(), torch.eye(4), atol=0.15)


def test_feature_noise_enters_after_each_layer_and_leaves_the_model_plain():
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 1, bias=False))
    model[1].weight.data.fill_(3)
    x, defended = torch.ones(4000, 1, 1, 1), FeatureNoise(model, 0.1, model)
    for each in (defended, copy.deepcopy(defended)):
        assert each(x).std().item() == pytest.approx(0.1 * (3**2 + 1) ** 0.5, rel=0.04)
    assert (model(x) == 3).all()
    with pytest.raises(ValueError, match="own modules"):
        FeatureNoise(model, 0.1, [nn.Flatten()])


def test_resize_and_pad_keeps_the_whole_image_at_a_uniform_size_and_place():
    out = ResizeAndPad(nn.Identity(), 0.5)(torch.ones(400, 1, 32, 48))[:, 0]
    height, width = out.amax(2).mean(1), out.amax(1).mean(1)
    assert torch.allclose(height, width, atol=0.03)  # cropping would shorten one of them
    assert stats.kstest(out.mean((1, 2)).sqrt(), "uniform", (0.5, 0.5)).pvalue > 0.01
    columns, is_small = out.sum(1), width < 0.8
    centre = columns @ ((torch.arange(48) + 0.5) / 48) / columns.sum(1)
    place = (centre - width / 2) / (1 - width)
    assert stats.kstest(place[is_small], "uniform").pvalue > 0.01
    x = torch.rand(2, 3, 5, 7, dtype=torch.float64)
    assert torch.allclose(ResizeAndPad(nn.Identity(), 0)(x), x)


def test_aaa_mirrors_the_lead_and_changes_no_prediction():
    aaa = AAA(nn.Identity(), period=4)
    logits = torch.tensor([[1.0, 0, -2], [0, 5.5, -1], [2, 2, 0]])
    assert aaa(logits).tolist() == [[3, 0, -2], [0, 6.5, -1], [6, 2, 0]]
    logits = 10 * torch.randn(1000, 5)
    assert aaa(logits).argmax(1).equal(logits.argmax(1))


def test_costs_and_matched_strengths_equal_their_closed_forms():
    plain = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False))
    plain[1].weight.data = torch.tensor([[0.0, 0, 0, 0], [1, -1, 1, -1]])
    images = torch.rand(1000, 1, 2, 2)
    scores = plain(images)[:, 1].detach()

    def wrong(std):  # the score's noise has the deviation std × |w|
        return stats.norm.cdf(-scores.abs() / (2 * std))

    def two_draws_differ(std):
        return (2 * wrong(std) * (1 - wrong(std))).mean()

    noisy, cost = partial(PixelNoise, plain), partial(disagreement, images=images)
    assert cost(plain) == 0
    assert cost(noisy(0.1)) == pytest.approx(two_draws_differ(0.1), abs=0.006)
    assert error_rate(noisy(0.1), images, scores > 0) == pytest.approx(wrong(0.1).mean(), abs=0.006)
    exact = optimize.brentq(lambda std: two_draws_differ(std) - 0.1, 1e-3, 1)
    assert match_strength(noisy, cost, 0.1) == pytest.approx(exact, rel=0.06)
    assert match_strength(noisy, cost, 0.01, between=(0.2, 1)) == 0.2
    assert plain.training
