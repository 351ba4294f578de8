"""Defences that vote or abstain, against a smoothed linear classifier whose outcomes are known."""

import pytest
import torch
import torch.nn.functional as F
import torchattacks
from scipy.stats import binom, norm
from torch import nn

import reit_audit

SIGMA, VOTES, QUORUM, EPS = 0.1, 25, 19, 0.15
DIRECTION = F.normalize(torch.linspace(-1, 1, 16), dim=0)
DISTANCES = torch.linspace(0.02, 0.4, 60)  # of each image from the boundary, in L2
LABELS = torch.arange(60) % 2
IMAGES = (0.5 + ((2 * LABELS - 1) * DISTANCES)[:, None] * DIRECTION).view(-1, 1, 4, 4)
SHORT = {"queries": 20, "steps": 10, "gradient_draws": 1, "norm": "L2", "progress": False}


def plain(x):
    score = (x.flatten(1) - 0.5) @ DIRECTION
    return torch.stack([-score, score], 1)


def votes(x, count=VOTES):
    noisy = x[:, None] + SIGMA * torch.randn(len(x), count, *x.shape[1:])
    return F.one_hot(plain(noisy.flatten(0, 1)).argmax(1), 2).view(len(x), count, 2).sum(1)


def smoothed(x):
    """A one-hot row, or a row of zeros if no class has a quorum."""
    return votes(x) >= QUORUM


def with_an_output(place):
    def model(x):
        accepted = smoothed(x)
        columns = list(accepted.T)
        columns.insert(place, ~accepted.any(1))
        return torch.stack(columns, 1)

    return model


def exact_shares(eps):
    """Right, abstained and wrong, once each image has moved by `eps` towards the boundary."""
    chance = norm.cdf((DISTANCES - eps) / SIGMA)
    right, wrong = (binom.sf(QUORUM - 1, VOTES, p).mean() for p in (chance, 1 - chance))
    return right, 1 - right - wrong, wrong


def evaluate(model, attacks, **options):
    options = {"norm": "L2", "eps": EPS, "progress": False, "sanity": False} | options
    return reit_audit.evaluate(model, IMAGES, LABELS, attacks=attacks, **options)


@pytest.mark.parametrize(
    ("model", "abstain"), [(smoothed, "tie"), (with_an_output(2), -1), (with_an_output(0), "0")]
)
def test_the_three_shares_are_those_of_the_formula(model, abstain):
    settings = {"transfer": {"steps": 10}}
    options = {"abstain": abstain, "surrogates": [plain], "settings": settings, "draws": 100}
    results = evaluate(model, ["clean", "transfer"], **options)
    for result, eps in zip(results.values(), (0, EPS), strict=True):
        shares = result.accuracy, result.abstention, result.error
        assert result.error == pytest.approx(exact_shares(eps)[2], abs=0.012)
        assert shares == pytest.approx(exact_shares(eps), abs=0.03)


def detector(x):
    """It rejects whatever lies within 0.05 of the boundary."""
    logits = plain(x)
    return torch.cat([logits, torch.full_like(logits[:, :1], 0.05)], 1)


class Detector(nn.Module):
    def forward(self, x):
        return detector(x)


@pytest.mark.parametrize("attack", ["adaptive", "pgd20", "autoattack", "label_adaptive", "object"])
def test_an_attack_is_not_content_with_an_abstention(attack):
    model = Detector()
    given = (
        {"object": torchattacks.PGDL2(model, EPS, EPS / 4, 20)} if attack == "object" else attack
    )
    settings = {"mean_field": {"n_queries": 9}, "averaged_square": {"n_queries": 9}}
    settings |= {"autoattack": {"steps": 20, "n_queries": 9}, "label_adaptive": {"n_queries": 3000}}
    result = evaluate(model, given, abstain=2, settings=settings)[attack]
    within_reach = (DISTANCES + 0.05 < EPS).float().mean().item()
    assert result.error == pytest.approx(within_reach, abs=0.04)
    assert result.error <= within_reach + 1e-6


def test_a_row_of_zeros_is_no_right_answer():
    result = evaluate(smoothed, "clean", draws=100)["clean"]
    assert result.accuracy == pytest.approx(exact_shares(0)[0], abs=0.02)
    assert 'abstain="tie"' in result.warnings[0]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float64])
def test_a_vote_that_is_steady_on_the_clean_images_is_random(dtype):
    def majority(x):
        return F.one_hot(votes(x, 101).argmax(1), 2).to(dtype)

    x, y = IMAGES[-8::2], LABELS[-8::2]  # far from the boundary, and of one class
    on_it = torch.full_like(x, 0.5)
    result = reit_audit.evaluate(majority, x, y, attacks=on_it, norm="L2", eps=0.5)["images"]
    assert result.draws == 20
    assert result.persistent_accuracy == 0 < result.accuracy


def test_the_audit_weighs_wrong_answers_against_clean_abstentions():
    report = reit_audit.audit(detector, IMAGES, LABELS, baseline=plain, eps=EPS, abstain=2, **SHORT)
    row = report.table.loc["adaptive"] / 100
    fooled, cost = (DISTANCES < EPS).float().mean(), (DISTANCES < 0.05).float().mean()
    wrong = (DISTANCES + 0.05 < EPS).float().mean()
    expected = wrong.item(), (fooled - wrong - cost).item()
    assert (row["wrong"], row["gain"]) == pytest.approx(expected, abs=1e-6)
    assert row["defended"] + row["abstained"] + row["wrong"] == pytest.approx(1)
    assert f"wrong answers go from {100 * fooled:.1f}% to {100 * wrong:.1f}%" in report.answer
    assert "net gain" in report.content("a.tex")
    assert "<th>abstained</th>" in report.content("a.html")


def test_a_model_that_always_abstains_does_not_help():
    def silent(x):
        return torch.zeros(len(x), 2)

    found = reit_audit.audit(
        silent, IMAGES, LABELS, baseline=plain, eps=EPS, abstain="tie", **SHORT
    )
    assert found.table.loc["adaptive", "wrong"] == 0
    assert found.answer.startswith("The defence costs more answers than it saves")


@pytest.mark.parametrize(
    ("given", "message"),
    [({}, "as `abstain`"), ({"abstain": 3}, "3 outputs"), ({"abstain": True}, "give the number")],
)
def test_mistakes_name_the_argument(given, message):
    with pytest.raises(ValueError, match=message):
        reit_audit.audit(detector, IMAGES, LABELS, baseline=plain, eps=EPS, **SHORT | given)
