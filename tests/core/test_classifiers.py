from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from reit_support.batches import class_numbers
from reit_support.classifiers import classify, logits_of

LOGITS, LABELS = torch.arange(12.0).view(4, 3), torch.tensor([2, 0, 1, 2])


@pytest.mark.parametrize(
    "output",
    [
        LOGITS,
        LOGITS.numpy(),
        LOGITS[:, :, None, None],
        SimpleNamespace(logits=LOGITS),
        namedtuple("Output", "features logits")(torch.ones(4, 7), LOGITS),
        (LOGITS, torch.ones(4, 3, 8, 8)),
        [torch.tensor(0.5), LOGITS, None],
        {"features": torch.ones(4, 7), "logits": LOGITS},
        {"out": LOGITS},
    ],
)
def test_logits_are_found(output):
    assert torch.equal(logits_of(output), LOGITS)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ((torch.ones(4, 7), LOGITS), "could each be the logits"),
        ({"maps": torch.ones(4, 3, 8)}, "None of the model's"),
        (LOGITS[:, :1], "single score"),
        (LABELS, "one-hot row"),
        (None, "NoneType"),
    ],
)
def test_unclear_outputs_are_refused(output, message):
    with pytest.raises(ValueError, match=message):
        logits_of(output)


def test_a_model_may_work_in_place():
    x = torch.ones(4, 3, requires_grad=True)
    classify(lambda images: images.mul_(2), x).sum().backward()
    assert (x == 1).all()
    assert (x.grad == 2).all()


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.tolist(),
        LABELS.byte(),
        LABELS.float(),
        LABELS[:, None],
        LABELS[None],
        LABELS.numpy().astype(np.uint16),
        pd.Series(LABELS.numpy(), index=[9, 8, 7, 6]),
        F.one_hot(LABELS),
        F.one_hot(LABELS, 4).bool(),
        F.one_hot(LABELS).double()[:, None],
    ],
)
def test_labels_are_read(labels):
    numbers = class_numbers(labels, 4)
    assert numbers.dtype == torch.int64
    assert torch.equal(numbers, LABELS)


def test_one_one_hot_row_is_one_label():
    assert class_numbers([[0, 0, 1]], 1).tolist() == [2]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS[:3], "as many labels"),
        (LABELS.view(2, 2), "as many labels"),
        (LABELS / 4, "whole class numbers"),
        (LOGITS.softmax(1), "soft labels"),
        (["cat", "dog", "cat", "dog"], "cat"),
    ],
)
def test_unclear_labels_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        class_numbers(labels, 4)
