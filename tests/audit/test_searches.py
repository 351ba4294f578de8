"""APGD against torchattacks', and wide probes against formulas."""

from functools import partial

import pytest
import torch
import torchattacks
from helpers import target_of
from torch import nn

from reit_audit import evaluate
from reit_audit.attacks import probes
from reit_audit.attacks.apgd import apgd, cross_entropy, dlr, mean_over_draws
from reit_audit.attacks.ball import Ball

BALLS = [Ball(0.1), Ball(0.6, "L2")]


def bumpy():
    """Curved enough for the step size to be halved at different times for different images."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 30), nn.Tanh(), nn.Linear(30, 5))
    model[1].weight.data *= 20
    return model.requires_grad_(False)


def probed_by(target, x, y, ball, n_queries):
    (search,) = probes.wide_probes(target, ball, n_queries, probes.PROBE_WIDTH, in_ball=False)
    return search.find(x, y, x)[0]


class Noisy(nn.Module):
    """Class 1 leads by w · (x − ½) + noise. It keeps a sample of what it is asked."""

    def __init__(self, weight, noise):
        super().__init__()
        self.weight, self.noise, self.asked = weight / weight.norm(), noise, []

    def lead(self, x):
        return (x - 0.5).flatten(1) @ self.weight.flatten()

    def forward(self, x):
        self.asked.append(x.detach()[..., :8, :8].clone())
        lead = self.lead(x) + self.noise * torch.randn(len(x))
        return torch.stack([-lead, lead], 1)


@pytest.mark.parametrize("ball", BALLS, ids=lambda ball: ball.norm)
@pytest.mark.parametrize(("name", "loss"), [("ce", cross_entropy), ("dlr", dlr)])
@pytest.mark.parametrize("steps", [1, 7, 60])
def test_apgd_finds_the_points_that_torchattacks_does(ball, name, loss, steps):
    model, x = bumpy(), torch.rand(40, 3, 4, 4)
    y, target = model(x).argmax(1), target_of(model, 64, x)
    reference = torchattacks.APGD(model, ball.norm, ball.eps, steps, loss=name)
    torch.manual_seed(1)
    theirs = reference.attack_single_run(x, y)[0]
    torch.manual_seed(1)
    ours = apgd(partial(mean_over_draws, target, y, loss, 1), x, ball, steps).highest_loss
    # Rounding can tip a comparison of two nearly equal losses, and with it one image's path.
    assert ((ours - theirs).abs().amax((1, 2, 3)) < 2e-3).float().mean() >= 0.9
    assert (loss(model(ours), y) - loss(model(theirs), y)).abs().median() < 1e-3
    assert ball.holds(ours - x).all()


@pytest.mark.parametrize("ball", BALLS, ids=lambda ball: ball.norm)
def test_neither_search_reads_from_the_device(ball):
    """A meta tensor has no values, so any read of one raises."""
    model, x = bumpy(), torch.rand(5, 3, 4, 4)
    target = target_of(model, 16, x).knowing(random=True).to("meta")
    target.finite = target.finite.to("meta")
    x, y = x.to("meta"), torch.zeros(5, dtype=torch.long, device="meta")
    climbed = apgd(partial(mean_over_draws, target, y, dlr, 2), x, ball, 3).highest_loss
    probed = probed_by(target, x, y, ball, 80)
    assert climbed.shape == probed.shape == x.shape
    assert target.spent.backward == 5 * 2 * 4
    assert target.spent.forward - target.spent.backward > 5 * 60


@pytest.mark.parametrize("order", [4, 12, 80, 1224])
def test_the_probes_are_orthogonal_signs(order):
    matrix = probes.hadamard(order, torch.empty(0))
    assert (matrix.abs() == 1).all()
    assert torch.equal(matrix.T @ matrix, order * torch.eye(order))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 32, 32), (3, 30, 47), (3, 224, 224)])
def test_a_plan_spends_most_of_its_budget_and_never_more(shape):
    for budget in (1, 9, 100, 777, 5000, 40_000, 1_000_000):
        plan = probes.plan_for(shape, budget, random=True)
        spent = plan.draws + plan.sweeps * (2 * plan.rows + probes.TRIED_RIVALS * plan.draws)
        assert (0.75 * budget if budget >= 5000 else 0) < spent <= budget


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_probes_reach_the_worst_case_of_a_smooth_model_at_224_px(norm):
    coarse = torch.randn(1, 3, 2, 2)
    model = Noisy(nn.functional.interpolate(coarse, 224, mode="bilinear"), noise=1.0)
    x, y = 0.2 + 0.6 * torch.rand(1, 3, 224, 224), torch.ones(1).long()
    ball = Ball(0.02) if norm == "Linf" else Ball(3.0, "L2")
    target = target_of(model, 8, x)
    target.spent.forward = 0
    found = probed_by(target, x, y, ball, 500)
    most = ball.eps * model.weight.norm(1 if norm == "Linf" else 2)
    assert model.lead(x) - model.lead(found) > 0.85 * most
    assert target.spent.forward <= 500
    assert ball.holds(found - x).all()


@pytest.mark.parametrize("in_ball", [False, True])
@pytest.mark.parametrize("ball", [Ball(0.02), Ball(0.15, "L2")], ids=lambda ball: ball.norm)
def test_each_query_attacker_keeps_to_its_budget_and_says_what_it_spent(ball, in_ball):
    model, x = Noisy(torch.randn(3, 4, 4), noise=0.02), 0.2 + 0.6 * torch.rand(1, 3, 4, 4)
    x = x + (0.4 - model.lead(x)) * model.weight  # out of reach, so that every part meets it
    y = torch.ones(1).long()
    settings = {"query_adaptive": {"n_queries": 299, "in_ball": in_ball}}
    options = {"eps": ball.eps, "norm": ball.norm, "draws": 7, "settings": settings}
    evaluate(model, x, y, attacks=["clean"], **options)
    for_looking, model.asked = sum(map(len, model.asked)) - 7, []

    results = evaluate(model, x, y, attacks=["query_adaptive"], **options)
    whole, turns = results["query_adaptive"].spent, results["query_adaptive"].turns
    assert [turn["attack"] for turn in turns] == ["wide_probes", "averaged_square", "single_square"]
    assert all(240 < turn["queries"] <= 299 for turn in turns)
    assert whole["queries"] == sum(turn["queries"] for turn in turns)
    assert whole["gradients"] == 0
    asked = torch.cat(model.asked)
    reported = whole["queries"] + whole["selection"] + whole["scoring"] + 7  # the clean image
    assert len(asked) == for_looking + reported + 2  # two passes look for flat scores
    assert 0 <= asked.min() <= asked.max() <= 1
    attacking = asked[for_looking:-100]  # the last passes examine the model again
    assert ball.holds(attacking - x).all() == in_ball


def test_the_farthest_point_in_l2_spends_what_clipping_leaves():
    x, gradient = torch.tensor([1.0, 0.5, 0.5]).view(1, 3, 1, 1), torch.ones(1, 3, 1, 1)
    change = Ball(0.2, "L2").farthest(x, gradient) - x
    assert change.flatten().tolist() == pytest.approx([0, 0.02**0.5, 0.02**0.5], abs=1e-5)
