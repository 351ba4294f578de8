"""One seed gives what it gave in the last release."""

import json
from pathlib import Path

import pytest
from seeded_outputs import ATTACKS, CASES, output_of

from reit_support.identity import REVISIONS
from reit_support.seeds import digest

OUTPUTS = json.loads((Path(__file__).parents[1] / "data" / "seeded_outputs.json").read_bytes())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_seeded_output(case):
    assert output_of(case) == pytest.approx(OUTPUTS[case], rel=1e-5, abs=1e-7)


# For each stage, the digest of its frozen outputs under revision 1, 2 and so on. Only append.
FROZEN_OUTPUTS = {
    "layer": ["731adb920c5e1389"],
    "trainer": ["17afcbcec89438e3"],
    "attack": ["bb7603f4de152c48"],
    "worst case": [None, None, None, "63ce2abaae4e5688"],  # the first three were not frozen
}
STOCK = ("clean", "fgsm", "mifgsm", "pgd", "pgd20", "eot_pgd", "eot_pgd20", "onepixel", "square")


@pytest.mark.parametrize("stage", FROZEN_OUTPUTS)
def test_a_stage_whose_seeded_outputs_change_has_a_new_revision(stage):
    cases = [case for case in OUTPUTS if case.startswith(stage)]
    if stage == "attack":
        cases = [f"attack: {name}" for name in STOCK]
    if stage == "worst case":
        cases += [f"attack: {name}" for name in ATTACKS if name not in (*STOCK, "deepfool")]
    found = digest({case: OUTPUTS[case] for case in cases})
    advice = f"Raise REVISIONS[{stage!r}], and append {found!r} to FROZEN_OUTPUTS."
    assert FROZEN_OUTPUTS[stage][REVISIONS[stage] - 1 :] == [found], advice
