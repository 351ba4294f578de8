"""`train` gives the right number for a model that is not what it seems, or refuses it."""

import copy
import math

import pytest
import torch
from helpers import Recomputing, digits_model, same_weights
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import TensorDataset

from reit_audit import evaluate
from reit_core import train

RECIPE = {"epochs": 2, "batch_size": 8, "attack_steps": 2, "device": "cpu", "progress": False}


@pytest.fixture
def data():
    return TensorDataset(torch.rand(16, 1, 4, 4, dtype=torch.float64), torch.arange(16) % 3)


@pytest.fixture
def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)).double()


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("trainer", ["pgd", "trades"])
@pytest.mark.parametrize("wrap", [lambda model: nn.Sequential(model, nn.Softmax(1)), Recomputing])
def test_a_softmax_or_a_recomputed_block_changes_nothing(wrap, trainer, plain, data):
    inner = copy.deepcopy(plain)
    ours, right = (train(m, data, data, trainer=trainer, **RECIPE) for m in (wrap(inner), plain))
    assert ours.history == [pytest.approx(row) for row in right.history]
    assert all(map(torch.allclose, inner.parameters(), plain.parameters()))


@pytest.mark.parametrize("zero_head", [False, True])
@pytest.mark.parametrize("step", [torch.Tensor.detach, lambda x: (20 * x).round() / 20])
def test_adversarial_training_needs_an_input_gradient(step, zero_head, plain, data):
    if zero_head:
        nn.init.zeros_(plain[-1].weight)
    model = nn.Sequential(Then(step), copy.deepcopy(plain))
    with pytest.raises(ValueError, match="needs the model's input gradient"):
        train(model, data, data, **RECIPE)
    with pytest.warns(UserWarning, match="PGD did not run"):
        run = train(model, data, data, trainer="natural", **RECIPE)
    assert math.isnan(run.history[-1]["robust"])
    assert not train(plain, data, data, **RECIPE).warnings


def test_a_gradient_that_misleads_is_named_beside_the_accuracy(plain, data):
    model = nn.Sequential(Then(lambda x: 2 * x.detach() - x), plain)
    with pytest.warns(UserWarning, match="PGD may overstate"):
        train(model, data, data, **RECIPE)


def test_micro_batch_counts_where_batch_statistics_do(plain, data, tmp_path):
    normalised = nn.Sequential(nn.BatchNorm2d(1).double(), copy.deepcopy(plain))
    train(copy.deepcopy(plain), data, out=tmp_path / "plain", micro_batch=2, **RECIPE)
    assert train(plain, data, out=tmp_path / "plain", **RECIPE).resumed
    train(copy.deepcopy(normalised), data, out=tmp_path, micro_batch=2, **RECIPE)
    with pytest.raises(ValueError, match="differs in micro_batch"):
        train(normalised, data, out=tmp_path, **RECIPE)


def test_a_new_adapters_dropout_is_off_and_mc_dropout_beside_it_is_on(digits):
    model = digits_model(reit=False).eval()
    model = get_peft_model(model, LoraConfig(lora_dropout=0.5, target_modules=["fc1"]))
    start = copy.deepcopy(model)
    train(model, digits.train, max_steps=2, trainer="natural", device="cpu")
    assert not same_weights(model, start)
    assert not any(module.training for module in model.modules())
    start.load_state_dict(model.state_dict())
    assert evaluate(start, digits.test.head(4), attacks="clean")["clean"].draws == 1
    start.backbone.blocks[0].mlp.drop1.train().p = 0.5
    assert evaluate(start, digits.test.head(4), attacks="clean")["clean"].draws == 20


def test_a_head_that_may_be_new_or_may_be_mc_dropout_is_refused(plain, data):
    plain.eval()[3] = nn.Sequential(nn.Dropout(), nn.Linear(8, 3).double())
    for call in (train, evaluate):
        with pytest.raises(ValueError, match=r"in train mode: 3\.0\."):
            call(plain, data)
    assert evaluate(plain.eval(), data, attacks="clean")["clean"].draws == 1
