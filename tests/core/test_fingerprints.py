import copy
import importlib
import subprocess
import sys
from collections import deque

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import digits_model
from PIL import Image
from torch import nn

from reit_core import train
from reit_core.runtime.fingerprints import changed_code, fingerprint
from reit_core.training import objectives

SOURCE = """
import torch
LEVELS = 4

class Round(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.round())
    backward = staticmethod(lambda _, gradient: gradient * 1)

def squeeze(x, shift=0):
    if x.ndim != 2:
        raise ValueError(f"Not flat: {x.shape}.")
    scaled = x * LEVELS
    return Round.apply(scaled) + shift

def unused():
    return 1

class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        torch.nn.init.ones_(self.weight), torch.nn.init.ones_(self.bias)
        self.options = {"sharp": True}

    def forward(self, x):
        return super().forward(squeeze(x))
"""


def of_source(source):
    namespace = {"__name__": "mine"}
    exec(source, namespace)
    return fingerprint(namespace["Model"]()).own


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LEVELS = 4", "LEVELS = 5"),
        ("gradient * 1", "gradient * 0"),
        ("shift=0", "shift=1"),
        ("+ shift", "- shift"),
        ("True", "False"),
        ("ones_(self.bias)", "zeros_(self.bias)"),
        ("self.options", "self.bias.requires_grad_(False); self.options"),
        ("self.options", "self.register_full_backward_hook(lambda *_: None); self.options"),
    ],
)
def test_whatever_decides_an_output_or_a_gradient_counts(old, new):
    assert of_source(SOURCE.replace(old, new)) != of_source(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("shift=0):", 'shift=0):\n    """A docstring."""\n\n    # and a remark'),
        ("scaled", "stretched"),
        ("Not flat", "Two axes are needed"),
        ("return 1", "return 2"),
        ("x * LEVELS", "(\n x\n * LEVELS\n)"),
    ],
)
def test_what_cannot_change_a_number_does_not_count(old, new):
    assert of_source(SOURCE.replace(old, new)) == of_source(SOURCE)


def test_closures_count_and_the_numbering_of_hooks_does_not():
    def scaled(factor):
        model = nn.Identity()
        model.register_forward_hook(lambda _, __, output: factor * output)
        return fingerprint(model)

    assert scaled(2) == scaled(2) != scaled(3)


def test_code_that_a_function_imports_when_it_runs_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lazy").mkdir()
    (tmp_path / "lazy" / "__init__.py").write_text("")
    (tmp_path / "lazy" / "part.py").write_text("def step(x): return x + 1")

    def function(x, name="step"):
        from lazy import part

        return getattr(part, name)(x)

    before = fingerprint(function)
    assert function(1) == 2
    assert fingerprint(function) == before
    sys.modules["lazy.part"].step = lambda x: x + 2
    assert fingerprint(function) != before
    del sys.modules["lazy"], sys.modules["lazy.part"]


def test_a_library_outside_site_packages_counts_by_its_version(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "elsewhere-1.2.dist-info").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "__init__.py").write_text("__version__ = '1.2'\ndef step(): pass")
    assert fingerprint(importlib.import_module("elsewhere").step).code["elsewhere"] == "1.2"
    del sys.modules["elsewhere"]


@pytest.mark.parametrize(
    "holder", [pd.DataFrame, pd.Series, Image.fromarray, lambda array: deque([array]), np.asarray]
)
def test_a_value_counts_by_all_of_its_content(holder):
    same, other = np.zeros(5000, np.uint8), np.zeros(5000, np.uint8)
    other[2500] = 1
    assert fingerprint(holder(same)) == fingerprint(holder(same.copy()))
    assert fingerprint(holder(same)) != fingerprint(holder(other))


def test_weights_can_be_left_out_and_the_mode_never_counts():
    first = digits_model(reit=False)
    second = copy.deepcopy(first).eval()
    second(torch.rand(2, 1, 8, 8)).sum().backward()
    assert fingerprint(first) == fingerprint(second)
    next(second.parameters()).data += 1
    assert fingerprint(first) != fingerprint(second)
    assert fingerprint(first, weights=False) == fingerprint(second, weights=False)


def test_a_patched_function_of_the_package_is_named(monkeypatch):
    before = fingerprint(train)
    monkeypatch.setattr(objectives, "divergence", lambda logits, target: logits.sum())
    after = fingerprint(train)
    assert "reit_core.training.objectives" in changed_code(before.code, after.code)
    assert before.own == after.own
    assert "torchattacks" not in before.code
    assert before.code["torch"] == torch.__version__


@pytest.mark.slow
def test_another_process_finds_the_same_fingerprints(trained):
    code = (
        "from reit_core import evaluate, train\n"
        "from reit_core.runtime.fingerprints import fingerprint\n"
        "found = fingerprint(train, evaluate).digest"
    )
    graph = trained["reit"](torch.rand(2, 1, 8, 8))  # its draws stay filed while it lives
    assert graph.requires_grad
    here = {}
    exec(code, here)  # this process has trained, and that one has not
    there = subprocess.check_output([sys.executable, "-c", f"{code}; print(found)"], text=True)
    assert there.strip() == here["found"]


def test_an_optimisers_class_is_the_same_before_and_after_its_first_use():
    class Mine(torch.optim.SGD):
        def step(self):
            return super().step()

    before = fingerprint(Mine)
    Mine([torch.zeros(1, requires_grad=True)])
    assert fingerprint(Mine) == before
