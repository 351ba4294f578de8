"""One seed gives what it gave in the last release."""

import json
from pathlib import Path

import pytest
from seeded_outputs import CASES, output_of

OUTPUTS = json.loads((Path(__file__).parents[1] / "data" / "seeded_outputs.json").read_bytes())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_seeded_output(case):
    assert output_of(case) == pytest.approx(OUTPUTS[case], rel=1e-5, abs=1e-7)
