"""Models and attacks that are easy to get a wrong number from."""

import logging
from functools import partial

import pytest
import torch
import torchattacks
from helpers import Recomputing
from torch import nn

import reit_audit
from reit_audit.defences import PixelNoise

evaluate = partial(reit_audit.evaluate, progress=False, sanity=False)
AUTOATTACK = {"attacks": "autoattack", "settings": {"autoattack": {"steps": 3, "n_queries": 5}}}


def linear(height=8, width=8, classes=10, dtype=torch.float32):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * height * width, classes)).to(dtype).eval()
    x = torch.randint(256, (8, 3, height, width)).to(dtype) / 255
    return model, x, model(x).argmax(1)


def test_an_attack_that_would_aim_at_the_true_label_is_refused():
    model, x, y = linear()
    attack = torchattacks.PGD(model)
    attack.set_mode_targeted_by_label(quiet=True)
    with pytest.raises(ValueError, match="labels as its targets"):
        evaluate(model, x, y, attacks=attack)


def test_a_deadline_needs_a_folder():
    with pytest.raises(ValueError, match="give a folder"):
        evaluate(*linear(), deadline=0)


@pytest.mark.parametrize("attack", ["pgd", "cw"])
def test_a_model_that_recomputes_its_block_keeps_its_gradient(attack):
    model, x, y = linear()
    options = {"attacks": attack, "eps": 0.004, "settings": {"cw": {"steps": 5}}}
    assert evaluate(Recomputing(model), x, y, **options) == evaluate(model, x, y, **options)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(("batch_size", "used_before"), [(256, False), (4, False), (256, True)])
def test_state_of_the_batchs_shape_is_named(batch_size, used_before):
    class Leaky(nn.Sequential):
        potential = 0.0

        def forward(self, x):
            self.potential = 0.8 * self.potential + super().forward(x)
            return self.potential

    model, x, y = linear()
    leaky = Leaky(*model)
    if used_before:
        leaky(x[:5])
    with pytest.raises(ValueError, match="state"):
        evaluate(leaky, x, y, attacks="clean", batch_size=batch_size)


def test_autoattack_takes_float64():
    assert evaluate(*linear(dtype=torch.float64), eps=0.2, **AUTOATTACK)["autoattack"].accuracy == 0


@pytest.mark.parametrize("size", [(24, 24), (32, 48)])
def test_autoattack_under_l2_takes_any_size(size):
    result = evaluate(*linear(*size), norm="L2", eps=1e-5, **AUTOATTACK)["autoattack"]
    assert result.accuracy == 1  # so that its last stage has run


@pytest.mark.parametrize(("noise", "is_said"), [(0, True), (0.01, False)])
def test_autoattack_misses_its_targeted_stage_only_where_it_has_one(noise, is_said, caplog):
    model, x, y = linear(classes=3)
    with caplog.at_level(logging.WARNING):
        result = evaluate(PixelNoise(model, noise), x, y, eps=1e-4, **AUTOATTACK)["autoattack"]
    assert ("targeted" in " ".join([*result.warnings, caplog.text])) == is_said
