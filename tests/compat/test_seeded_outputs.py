"""One seed gives what it gave in the last release."""

import json
from pathlib import Path

import pytest
from seeded_outputs import CASES, output_of

from reit_support.identity import REVISIONS
from reit_support.seeds import digest

OUTPUTS = json.loads((Path(__file__).parents[1] / "data" / "seeded_outputs.json").read_bytes())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_seeded_output(case):
    assert output_of(case) == pytest.approx(OUTPUTS[case], rel=1e-5, abs=1e-7)


# For each stage, the digest of its frozen outputs under revision 1, 2 and so on. Only append.
# None is a revision that was not frozen.
FROZEN_OUTPUTS = {
    "layer": ["731adb920c5e1389"],
    "trainer": ["d701a40cc7c62872"],
    "attack": ["5abbd11746bfcdaa"],
    "worst case": [
        None,
        None,
        None,
        "b36c4051d873cc00",
        "d9aea6a9cadbbb53",
        "966cd9aac6e1def9",
    ],
}
OUR_SEARCHES = ("attack: averaged_square", "attack: single_square", "attack: wide_probes")


def stage_of(case):
    return "worst case" if case in OUR_SEARCHES else case.partition(":")[0]


@pytest.mark.parametrize("stage", FROZEN_OUTPUTS)
def test_a_stage_whose_seeded_outputs_change_has_a_new_revision(stage):
    cases = [case for case in OUTPUTS if stage_of(case) == stage]
    found = digest({case: OUTPUTS[case] for case in cases})
    advice = f"Raise REVISIONS[{stage!r}], and append {found!r} to FROZEN_OUTPUTS."
    assert FROZEN_OUTPUTS[stage][REVISIONS[stage] - 1 :] == [found], advice
