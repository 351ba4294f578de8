"""The audit against models whose true worst case is known."""

import pytest
import torch
from helpers import tensors_of
from torch import nn

from reit_audit import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::reit_audit.evaluation.EvaluationWarning")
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


@pytest.mark.parametrize("on_weights", [False, True])
def test_adaptive_is_within_a_point_of_the_truth_where_stock_attacks_are_not(on_weights):
    model = NoisyLinear(1.0, on_weights)
    x = 0.2 + 0.6 * torch.rand(2000, 3, 4, 4)
    x = x - x.mean((1, 2, 3), keepdim=True) + 0.5
    y = ((x.flatten(1) - 0.5) @ model.weight > 0).long()
    attacks = ["square", "autoattack", "adaptive"]
    results = evaluate(
        model, x, y, attacks=attacks, eps=EPS, settings=SHORT, batch_size=2000, keep_images=True
    )
    truth = model.true_worst_case(x, y)
    reached = model.expected_accuracy(results["adaptive"].adversarial, y).mean()
    assert truth - 1e-4 <= reached < truth + 0.01
    assert abs(results["adaptive"].accuracy - truth) < 0.01
    for stock in ("square", "autoattack"):
        assert results[stock].accuracy > truth + 0.05
        assert "lucky miss" in results[stock].warnings[0]
    assert "mean_field" not in results


def test_on_a_fixed_model_adaptive_is_as_strong_as_pgd_and_autoattack(trained, digits):
    settings = {"mean_field": {"n_queries": 500}, "averaged_square": {"n_queries": 500}}
    attacks = ["clean", "pgd20", "autoattack", "adaptive"]
    results = evaluate(
        trained["vanilla"], digits.test.head(200), attacks=attacks, eps=0.125, settings=settings
    )
    assert 0.2 < results["adaptive"].accuracy < results["clean"].accuracy - 0.2
    for rival in ("pgd20", "autoattack", "eot_apgd", "mean_field", "averaged_square"):
        assert results["adaptive"].accuracy <= results[rival].accuracy
    assert results["adaptive"].draws == 1
    assert not any(result.warnings for result in results.values())
    assert len(results["adaptive"].checks) == 4


def test_on_reit_adaptive_is_no_weaker_than_its_parts(trained, digits):
    results = evaluate(
        trained["reit"],
        *tensors_of(digits.test.head(100)),
        attacks=["adaptive"],
        eps=0.125,
        settings=SHORT | {"eot_apgd": {"steps": 10, "draws": 2}},
        sanity=False,
    )
    assert list(results) == ["adaptive", "eot_apgd", "mean_field", "averaged_square"]
    assert results["adaptive"].accuracy <= min(r.accuracy for r in results.values()) + 0.02


def test_averaged_square_pays_for_every_draw():
    model, seen = NoisyLinear(1.0, False), []
    model.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    x, y = torch.rand(10, 3, 4, 4), torch.zeros(10).long()
    settings = {"averaged_square": {"n_queries": 200, "draws": 10}}
    evaluate(model, x, y, attacks=["averaged_square"], draws=7, settings=settings)
    assert seen.count(10) == 200 + 7


def test_masked_gradients_are_flagged(trained, digits):
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = trained["vanilla"]

        def forward(self, x):
            return self.model((16 * x).round() / 16)

    with pytest.warns(UserWarning, match="Sanity check failed"):
        results = evaluate(
            Quantised(), digits.test.head(128), attacks=["adaptive"], eps=0.2, settings=SHORT
        )
    failed = [check["check"] for check in results["adaptive"].checks if not check["passed"]]
    assert failed == [
        "ε = 0.5 leaves about nothing",
        "averaged Square does not beat the gradient attacks",
    ]
