import gc
from collections import Counter

import pytest
import torch
from helpers import DIGITS_RECIPE, digits_model

from reit_core import train
from reit_study import load_data
from reit_support import release

gc.set_threshold(100_000)  # with torch loaded, the default spends seconds on needless collections
release.RELEASED = release.manifest()  # or a clone with edits would reuse no result of a release


def pytest_collection_modifyitems(items):
    """Files with the most slow tests first, so that no worker is left with one at the end."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded_and_private(monkeypatch, tmp_path_factory):
    torch.manual_seed(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def digits():
    return load_data("digits")


@pytest.fixture(scope="session")
def trained(digits):
    """A vanilla and a ReiT model that have learnt the digits. Copy one before changing it."""
    models = {"vanilla": digits_model(reit=False), "reit": digits_model()}
    for model in models.values():
        train(model, digits.train, **DIGITS_RECIPE | {"epochs": 8})
    return models
