"""One seed gives what it gave in the last release, and that release's pickles still open."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from seeded_outputs import CASES, output_of

import reit_core

FROZEN = Path(__file__).parents[1] / "data" / "frozen"
OUTPUTS = json.loads((FROZEN / "outputs.json").read_text(encoding="utf-8"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_seeded_output(case):
    assert output_of(case) == pytest.approx(OUTPUTS[case], rel=1e-5, abs=1e-7)


def test_released_pickles_open_and_the_model_goes_on_with_its_tokens():
    saved = pickle.loads((FROZEN / "objects_5e6a4a3.pickle").read_bytes())
    objects = pickle.loads(saved["objects"])
    logits = objects["model"](objects["images"])
    assert torch.allclose(logits, torch.tensor(saved["next logits"], dtype=torch.float64))
    assert isinstance(objects["result"], reit_core.Result)
    assert objects["result"].correct == saved["correct"]
    assert objects["result"].estimate == objects["estimate"]
    assert isinstance(objects["attack"], reit_core.Attack)
    assert objects["attack"].is_own
    assert objects["split"][1][0].shape == (1, 8, 8)
