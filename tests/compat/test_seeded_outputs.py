"""One seed gives what it gave in the last release, and that release's pickles still open."""

import json
import pickle
from pathlib import Path

import pytest
from helpers import pictures, relative_error, tiny
from seeded_outputs import CASES, output_of

import reit_core

FROZEN = Path(__file__).parents[1] / "data" / "frozen"
OUTPUTS = json.loads((FROZEN / "outputs.json").read_text(encoding="utf-8"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_seeded_output(case):
    assert output_of(case) == pytest.approx(OUTPUTS[case], rel=1e-5, abs=1e-7)


def pickled(name):
    return pickle.loads((FROZEN / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("release", ["ad4df92", "5e6a4a3"])
def test_a_pickled_model_is_the_same_entangled_model(release):
    expected, x = reit_core.entangle(tiny(), seed=1), pictures()
    if release == "ad4df92":
        model = pickled("model_ad4df92")
    else:
        model = pickle.loads(pickled("objects_5e6a4a3")["objects"])["model"]
    model(x)  # with the tokens that it had prepared
    reit_core.seed_tokens(model, 1)
    assert relative_error(model(x), expected(x)) < 1e-5
    assert isinstance(model.blocks[0].attn, reit_core.method.layer.EntangledAttention)
    assert not isinstance(tiny().blocks[0].attn, reit_core.method.layer.EntangledAttention)


def test_pickled_results_attacks_and_data_open():
    saved = pickled("objects_5e6a4a3")
    objects = pickle.loads(saved["objects"])
    assert isinstance(objects["result"], reit_core.Result)
    assert objects["result"].correct == saved["correct"]
    assert objects["result"].estimate == objects["estimate"]
    assert isinstance(objects["attack"], reit_core.Attack)
    assert objects["attack"].is_own
    assert objects["split"][1][0].shape == (1, 8, 8)
