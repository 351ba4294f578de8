"""Defences that keep every prediction and reshape the logits, against exact worst cases."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import target_of
from torch import nn

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import resolve_settings
from reit_audit.attacks.scores import has_reshaped_scores
from reit_audit.attacks.table import ATTACKS


def with_margin(bend):
    """Move the top logit alone, so that its lead m becomes bend(m)."""

    def reshape(z, x):
        top = z.topk(2)
        lead = -top.values.diff()
        return z.scatter_add(1, top.indices[:, :1], bend(lead) - lead)

    return reshape


def mirrored(width):
    return with_margin(lambda m: (2 * (m / width).floor() + 1) * width - m)


def checkered(x):
    return (x - 0.5).flatten(1)[:, ::2].sum(1, keepdim=True)


RESHAPINGS = {
    "mirrored, wide": mirrored(4),
    "mirrored": mirrored(0.6),
    "mirrored, narrow": mirrored(0.02),
    "waves": with_margin(lambda m: m + 0.6 * (2 * math.pi * m).sin()),
    "inverse": with_margin(lambda m: 1 / (m + 0.1)),
    "reversed far away": with_margin(lambda m: m.minimum(0.25 / m)),
    "cubes": lambda z, x: (z + 1) ** 3,
    "tanh": lambda z, x: (2 * z).tanh(),
    "cubed margin": with_margin(lambda m: m**3 + 0.001 * m),
    "scaled by the image": lambda z, x: z * (3 * checkered(x)).exp(),
    "scaled by a hash": lambda z, x: z * (1.1 + (1e4 * checkered(x)).sin()),
    "scaled at random": lambda z, x: z * (0.1 + torch.rand_like(z[:, :1])),
    "labels": lambda z, x: F.one_hot(z.argmax(1), z.shape[1]).to(z),
}


class Linear(nn.Module):
    def __init__(self, weight, reshape=lambda z, x: z, noise=0.0):
        super().__init__()
        self.weight, self.reshape, self.noise = nn.Buffer(weight), reshape, noise

    def forward(self, x):
        seen = x + self.noise * torch.randn_like(x) if self.noise else x
        return self.reshape((seen - 0.5).flatten(1) @ self.weight.T, x)


def problem(classes=3, norm="Linf", shape=(3, 4, 4)):
    """Images with their exact distance to the boundary, and an ε that breaks about half."""
    torch.manual_seed(0)
    weight = 0.4 * torch.randn(classes, math.prod(shape))
    x = 0.2 + 0.6 * torch.rand(100, *shape)
    z = Linear(weight)(x)
    y = z.argmax(1)
    reach = (weight[y, None] - weight).norm(1 if norm == "Linf" else 2, dim=2)
    distance = ((z.amax(1, keepdim=True) - z) / reach).nan_to_num(torch.inf).amin(1)
    ball = Ball(distance.quantile(0.5).item(), norm)
    return SimpleNamespace(weight=weight, x=x, y=y, ball=ball)


def accuracy_left(case, model, n_queries, in_ball=False, attack="boundary_probes"):
    """After an attack, which must keep to its budget."""
    target = target_of(model, 4096, case.x)
    target.spent.forward = 0
    settings = ATTACKS[attack].defaults | {"n_queries": n_queries, "in_ball": in_ball}
    found = ATTACKS[attack].run(target, case.x, case.y, case.ball, settings)
    assert target.spent.forward <= n_queries * len(found)
    assert case.ball.holds(found - case.x).all()
    return (target.draw_logits(found, 50).argmax(2) == case.y).float().mean().item()


@pytest.mark.parametrize("name", RESHAPINGS)
def test_a_reshaping_is_noticed_or_harmless_and_does_not_protect(name):
    case = problem()
    model = Linear(case.weight, RESHAPINGS[name])
    assert model(case.x).argmax(1).equal(case.y)
    assert 0.5 <= accuracy_left(case, model, 3000) <= 0.53
    if not has_reshaped_scores(target_of(model, 4096, case.x), case.x, case.ball):
        assert name in ("cubes", "tanh")
        assert accuracy_left(case, model, 3000, attack="wide_probes") <= 0.53


@pytest.mark.parametrize(
    "ending",
    [
        lambda z, x: 30 * z - 7,
        lambda z, x: z.softmax(1),
        lambda z, x: z + 0.1 * torch.randn_like(z),
    ],
)
@pytest.mark.parametrize("noise", [0.0, 0.05])
def test_a_temperature_a_softmax_and_noise_are_left_to_the_usual_attacks(ending, noise):
    case = problem()
    target = target_of(Linear(case.weight, ending, noise), 4096, case.x)
    assert not has_reshaped_scores(target, case.x, case.ball)


@pytest.mark.parametrize(
    ("options", "in_ball"),
    [({"norm": "L2"}, False), ({"classes": 10}, False), ({"shape": (1, 3, 11)}, False), ({}, True)],
)
def test_other_bounds_and_shapes(options, in_ball):
    case = problem(**{"classes": 2} | options)
    model = Linear(case.weight, mirrored(4))
    assert 0.5 <= accuracy_left(case, model, 5000, in_ball) <= 0.53


@pytest.mark.parametrize(("norm", "noise"), [("Linf", 0), ("L2", 0), ("Linf", 0.002)])
def test_labels_alone_come_close_to_the_worst_case_and_no_score_is_read(norm, noise):
    case, found = problem(norm=norm), []
    for ending in (lambda z, x: z, RESHAPINGS["inverse"]):
        target = target_of(Linear(case.weight, ending, noise), 4096, case.x)
        target.spent.forward = 0
        torch.manual_seed(0)
        attack = ATTACKS["label_adaptive"]
        found.append(attack.run(target, case.x, case.y, case.ball, {"n_queries": 1500}))
        assert target.spent.forward <= 1500 * len(case.x)
    assert torch.equal(*found)
    assert case.ball.holds(found[0] - case.x).all()
    assert 0.5 <= (Linear(case.weight)(found[0]).argmax(1) == case.y).float().mean() <= 0.6


def test_a_noisy_model_gains_nothing_from_mirrored_scores():
    case = problem(classes=2)
    towards = (case.weight[1 - case.y] - case.weight[case.y]).view_as(case.x)
    model = Linear(case.weight, mirrored(0.6), noise=0.05)
    gap = case.weight.diff(dim=0)[0]
    lead = -((case.x - 0.5 + case.ball.eps * towards.sign()) * towards).sum((1, 2, 3))
    exact = torch.special.ndtr(lead / (0.05 * gap.norm())).mean().item()
    assert has_reshaped_scores(target_of(model, 4096, case.x), case.x, case.ball)
    assert accuracy_left(case, model, 3000) == pytest.approx(exact, abs=0.03)


@pytest.mark.parametrize("n_queries", [1, 40, 90, 130, 300])
@pytest.mark.parametrize(("noise", "in_ball"), [(0, False), (0.05, False), (0.05, True)])
def test_a_small_budget_is_kept(n_queries, noise, in_ball):
    case = problem()
    assert accuracy_left(case, Linear(case.weight, noise=noise), n_queries, in_ball) > 0.35


def test_the_estimated_gradient_follows_the_budget_of_queries():
    resolved = resolve_settings(["estimated_gradient"], {"averaged_square": {"n_queries": "1e2"}})
    assert resolved["estimated_gradient"]["n_queries"] == 800


def test_it_takes_the_settings_of_wide_probes():
    given = {"query_adaptive": {"n_queries": 700, "in_ball": True}}
    resolved = resolve_settings(["query_adaptive", "boundary_probes"], given)
    assert resolved["boundary_probes"] == given["query_adaptive"]
