"""Training leaves frozen parts frozen, and does not depend on the caller's torch mode."""

import copy
import multiprocessing
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import same_weights
from torch import nn
from torch.utils.data import TensorDataset, get_worker_info

from reit_core import train

RECIPE = {"trainer": "fgsm", "epochs": 1, "batch_size": 8, "device": "cpu", "progress": False}


@pytest.fixture
def data():
    return TensorDataset(torch.rand(16, 1, 4, 4), torch.arange(16) % 3)


@pytest.fixture
def model():
    stem = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
    return nn.Sequential(stem, nn.Dropout(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("prepare", "learns"),
    [
        (lambda model: model[0].eval().requires_grad_(False), False),
        (lambda model: model.eval()[0].requires_grad_(False), False),
        (lambda model: model[0][1].eval(), False),
        (lambda model: model[0].requires_grad_(False), True),
        (lambda model: model[0].eval(), True),  # as a pretrained backbone is loaded
        (lambda model: model.eval(), True),
    ],
)
def test_a_batch_norm_learns_unless_it_was_frozen(model, data, prepare, learns, tmp_path):
    prepare(model)
    train(model, data, data, out=tmp_path, **RECIPE)
    assert model[0][1].num_batches_tracked == 2 * learns
    assert not any(module.training for module in model.modules())


def test_mc_dropout_is_still_on_after_training(model, data):
    model.eval()[1].train()
    train(model, data, **RECIPE)
    assert [module for module in model.modules() if module.training] == [model[1]]


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_the_callers_torch_mode_changes_nothing(model, data, mode):
    with mode():
        twin = copy.deepcopy(model)
        train(twin, data, **RECIPE)
    train(model, data, **RECIPE)
    assert same_weights(model, twin)


def test_trades_learns_with_masked_classes_as_without_them(model, data):
    masked = copy.deepcopy(model)
    masked.register_forward_hook(lambda _, __, logits: F.pad(logits, (0, 2), value=-torch.inf))
    for each in (model, masked):
        train(each, data, **RECIPE | {"trainer": "trades", "attack_steps": 1})
    assert torch.allclose(masked[2].weight, model[2].weight, atol=1e-5)


class FailsInAWorker(TensorDataset):
    def __getitem__(self, index):
        if get_worker_info() is not None:
            raise OSError("the disk is gone")
        return super().__getitem__(index)


@pytest.mark.slow
def test_no_worker_outlives_its_error(model, data):
    before = set(multiprocessing.active_children())
    with pytest.raises(OSError, match="the disk is gone") as caught:
        train(model, FailsInAWorker(*data.tensors), workers=1, **RECIPE)
    assert caught.traceback  # which is still alive, as it is when a script ends
    assert set(multiprocessing.active_children()) <= before
