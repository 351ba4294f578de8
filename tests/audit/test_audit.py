"""The audit against models whose true worst case is known."""

import pytest
import torch
from torch import nn

from reit_audit import evaluate

EPS = 0.02
SHORT = {
    "square": {"n_queries": 500},
    "eot_apgd": {"steps": 20, "draws": 10},
    "mean_field": {"steps": 20, "n_queries": 200},
    "averaged_square": {"n_queries": 500},
}


class NoisyLinear(nn.Module):
    """Class 1 leads by w · (x − ½) plus Gaussian noise: on the score, or on every weight."""

    def __init__(self, noise, on_weights):
        super().__init__()
        self.weight, self.noise, self.on_weights = nn.Parameter(torch.randn(48)), noise, on_weights

    def forward(self, x):
        x = x.flatten(1) - 0.5
        if self.on_weights:  # the pixel sum scales it, so gradients are noisy too
            score = x @ self.weight + self.noise * torch.randn(len(x)) * (1 + 0.5 * x.sum(1))
        else:
            score = x @ self.weight + self.noise * torch.randn(len(x))
        return torch.stack([-score / 2, score / 2], 1)

    def expected_accuracy(self, x, y):
        x = x.flatten(1) - 0.5
        deviation = self.noise * ((1 + 0.5 * x.sum(1)).abs() if self.on_weights else 1)
        return torch.special.ndtr((2 * y - 1) * (x @ self.weight) / deviation).detach()

    def true_worst_case(self, x, y):
        """A ratio of affine functions is least at a corner where sign(w + λ) points, for some λ."""
        shifts = torch.cat([-self.weight.detach().sort().values + 1e-4, torch.tensor([-9.0])])
        signs = (self.weight.detach() + shifts[:, None]).sign().view(-1, 1, 3, 4, 4)
        corners = x - EPS * (2 * y - 1).view(-1, 1, 1, 1) * signs
        return torch.stack([self.expected_accuracy(c, y) for c in corners]).amin(0).mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("on_weights", [False, True])
def test_adaptive_is_within_a_point_of_the_truth_where_stock_attacks_are_not(on_weights):
    model = NoisyLinear(1.0, on_weights)
    x = 0.2 + 0.6 * torch.rand(1000, 3, 4, 4)
    x = x - x.mean((1, 2, 3), keepdim=True) + 0.5
    y = ((x.flatten(1) - 0.5) @ model.weight > 0).long()
    options = {"eps": EPS, "settings": SHORT, "batch_size": 1000, "keep_images": True}
    results = evaluate(model, x, y, attacks="adaptive", sanity=False, **options)
    results |= evaluate(model, x, y, attacks=["square", "short_autoattack"], **options)
    truth = model.true_worst_case(x, y)
    reached = model.expected_accuracy(results["adaptive"].adversarial, y).mean()
    assert truth - 1e-4 <= reached < truth + 0.01
    assert abs(results["adaptive"].accuracy - truth) < 0.01
    for stock in ("square", "short_autoattack"):
        assert results[stock].accuracy > truth + 0.05
        assert "first wrong prediction" in results[stock].warnings[0]
    assert "mean_field" not in results["adaptive"].settings


@pytest.mark.slow
def test_on_a_fixed_model_the_audit_is_as_strong_as_pgd_and_autoattack(trained, digits):
    settings = {
        "eot_apgd": {"steps": 20},
        "mean_field": {"steps": 30, "n_queries": 20},
        "averaged_square": {"n_queries": 20},
        "autoattack": {"steps": 10, "n_queries": 20},
    }
    options = {"images": digits.test.head(40), "eps": 0.125, "settings": settings}
    adaptive = evaluate(trained["vanilla"], attacks="adaptive", **options)["adaptive"]
    stock = evaluate(trained["vanilla"], attacks=["clean", "pgd20", "autoattack"], **options)
    assert 0.2 < adaptive.accuracy < stock["clean"].accuracy - 0.2
    assert adaptive.accuracy <= min(result.accuracy for result in stock.values())
    assert adaptive.draws == 1
    assert not any(result.warnings for result in (adaptive, *stock.values()))
    assert len(adaptive.checks) == 4


def test_on_reit_adaptive_attacks_the_mean_field_too(trained, digits):
    settings = {
        "eot_apgd": {"steps": 3, "draws": 2},
        "mean_field": {"steps": 3, "targets": 1, "n_queries": 5},
        "averaged_square": {"n_queries": 20},
    }
    options = {"eps": 0.125, "settings": settings, "draws": 5, "sanity": False}
    attacks = ["adaptive", "averaged_square"]
    results = evaluate(trained["reit"], digits.test.head(24), attacks=attacks, **options)
    first = results["adaptive"].turns[0]
    assert first["attack"] == "mean_field"
    assert sum(first["left"]) / (24 * 5) < results["averaged_square"].accuracy - 0.1


def test_averaged_square_pays_for_every_draw():
    model, seen = NoisyLinear(1.0, False), []
    model.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    x, y = torch.rand(70, 3, 4, 4), torch.zeros(70).long()  # more than any probe takes
    settings = {"averaged_square": {"n_queries": 200, "draws": 10}}
    evaluate(model, x, y, attacks=["averaged_square"], draws=7, settings=settings)
    assert seen.count(70) == 200 + 7


def test_masked_gradients_are_flagged():
    linear, x = NoisyLinear(0.0, False), torch.rand(128, 3, 4, 4)

    def quantised(images):
        return linear((16 * images).round() / 16)

    settings = {name: values | {"steps": 2} for name, values in SHORT.items() if "steps" in values}
    settings |= {"averaged_square": {"n_queries": 100}, "estimated_gradient": {"n_queries": 300}}
    with pytest.warns(UserWarning, match="sanity check .* failed"):
        results = evaluate(
            quantised, x, quantised(x).argmax(1), attacks="adaptive", eps=0.2, settings=settings
        )
    failed = [check["check"] for check in results["adaptive"].checks if not check["passed"]]
    assert failed == [
        "ε = 0.5 leaves about nothing",
        "the other attacks add little to the gradient attacks",
    ]
