"""A witness sees an edit and forgives rounding, and a stored file is checked against its digest."""

import json
import runpy
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

from reit_core.runtime.files import (
    DamagedFileError,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)
from reit_core.runtime.seeds import digest
from reit_core.runtime.sources import function_digest
from reit_core.runtime.witness import REVISIONS, differences, sketch, value_witness

OUTPUTS = Path(__file__).parents[1] / "data" / "frozen" / "outputs.json"
# For each stage, the digest of its frozen outputs under revision 1, 2 and so on. Only append.
FROZEN_OUTPUTS = {
    "layer": ["731adb920c5e1389"],
    "trainer": ["17afcbcec89438e3"],
    "attack": ["aca7a4366148d5da"],
}


@pytest.mark.parametrize("stage", FROZEN_OUTPUTS)
def test_a_stage_whose_seeded_outputs_change_has_a_new_revision(stage):
    outputs = json.loads(OUTPUTS.read_text(encoding="utf-8"))
    found = digest({case: values for case, values in outputs.items() if case.startswith(stage)})
    advice = f"Raise REVISIONS[{stage!r}], and append {found!r} to FROZEN_OUTPUTS."
    assert FROZEN_OUTPUTS[stage][REVISIONS[stage] - 1 :] == [found], advice


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_sketches_agree_through_rounding_and_not_through_an_edit(size):
    generator = torch.Generator().manual_seed(size)
    values, noise = torch.randn(2, size, generator=generator)
    stored = {"part": sketch(values)}
    assert not differences(stored, {"part": sketch(values * (1 + 1e-5 * noise))})
    for edited in (values * 1.001, values + 0.01 * noise, torch.cat([values[1:], -values[:1]])):
        assert differences(stored, {"part": sketch(edited)}) == ["part"]


def test_other_parts_must_be_equal_and_a_missing_part_is_not_compared():
    assert differences({"a": "x", "b": 1, "c": 2}, {"a": "y", "b": 1, "d": 3}) == ["a"]


def test_a_small_number_in_a_value_counts_beside_a_large_one():
    stored, rounded, edited = (
        value_witness("it", {"total": 1e9, "share": share}) for share in (0.5, 0.500001, 0.52)
    )
    assert not differences(stored, rounded)
    assert differences(stored, edited)


SOURCE = '''
import types
STEPS, log = 10, []
config = types.SimpleNamespace(sizes={"first": 3, "unread": 4}, stds=[0.25], calls=0)
def idea(model, rate=0.5):
    """What it does."""
    total = rate * STEPS  # a comment
    log.append(total * config.sizes["first"] * sum(config.stds))
    config.calls += 1
    if total > 9:
        raise ValueError("too large")
    print("done")
    return total + 1
'''


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("# a comment", "\n\n    # another", False),
        ("What it does.", "More words.", False),
        ("too large", "far too large", False),
        ('print("done")', "", False),
        ("total", "product", False),
        ("model,", "model: object,", False),
        ("[]", "[1]", False),
        ('"unread": 4', '"unread": 5', False),
        ("calls=0", "calls=7", False),
        ('"first": 3', '"first": 2', True),
        ("[0.25]", "[0.75]", True),
        ("+ 1", "+ 2", True),
        ("0.5", "0.6", True),
        ("10,", "11,", True),
        ("> 9", "> 8", True),
    ],
)
def test_only_an_edit_that_can_change_a_number_changes_a_function(old, new, counts, tmp_path):
    def digest_of(name, text):
        (tmp_path / name).write_text(text)
        return function_digest(runpy.run_path(str(tmp_path / name))["idea"])

    assert (digest_of("a.py", SOURCE) != digest_of("b.py", SOURCE.replace(old, new))) is counts


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x


@pytest.mark.parametrize(
    "made_with",
    [
        Scaled,
        lambda value: Scaled(value).__call__,
        lambda value: partial(pow, exp=value),
        lambda value: lambda x: value * x,
        lambda value: partial(torch.mul, torch.tensor(value)),
        lambda value: eval(f"lambda x: {value} * x"),  # no file holds its source
    ],
)
def test_a_value_counts_however_it_is_bound(made_with):
    first, same, other = (function_digest(made_with(value)) for value in (2, 2, 3))
    assert first == same != other


def test_any_changed_byte_of_a_file_is_refused_or_changes_nothing(tmp_path):
    tensors, content = {"w": torch.arange(4.0), "none": torch.zeros(0)}, {"step": 12, "a": {1: 0.5}}
    write_tensors(tmp_path / "tensors", "checkpoint", tensors, content)
    write_json(tmp_path / "json", "record", content)
    for name, kind, read in (
        ("tensors", "checkpoint", read_tensors),
        ("json", "record", read_json),
    ):
        path = tmp_path / name
        whole, expected = path.read_bytes(), digest(read(path, kind))
        name_of_digest = range(start := whole.index(b"content_digest"), start + 14)
        for place in set(range(len(whole))) - set(name_of_digest):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            try:
                found = digest(read(path, kind))
            except ValueError as error:
                found = expected if str(path) in str(error) else error
            assert found == expected


def test_a_file_that_ends_in_zeros_is_damaged_and_one_without_a_digest_opens(tmp_path):
    path, tensors = tmp_path / "model.safetensors", {"w": torch.ones(100)}
    write_tensors(path, "checkpoint", tensors, {})
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    with pytest.raises(DamagedFileError, match=r"model\.safetensors"):
        read_tensors(path, "checkpoint")
    stamp = {"format": "reit checkpoint", "format_version": 1}
    safetensors.torch.save_file(tensors, path, {"reit": json.dumps(stamp)})
    assert read_tensors(path, "checkpoint")[0]["w"].equal(tensors["w"])
