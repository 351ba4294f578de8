import pytest
import torch
from helpers import DIGITS_RECIPE, digits_model

from reit_core import load_data, train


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
