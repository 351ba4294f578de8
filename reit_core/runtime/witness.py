"""Witnesses, which decide whether a stored result may be reused.

A witness is a small piece of the work, such as a model's logits on a few images. It is stored with
the result and computed again before each reuse, so it shows an edit however the edit was made.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_core.runtime.seeds import digest

# Raise a stage's number when a change to it alters what a seed gives. Stored results that depend
# on that stage are then computed again.
REVISIONS = {"layer": 1, "trainer": 1, "attack": 1, "worst case": 2}

TOLERANCE = 1e-4  # relative. It allows for float32's rounding on another processor.
SKETCH_LENGTH = 8

# Each part is named as a message would name it, such as "the model's logits". A sketch is
# compared with the tolerance, and any other JSON value must be equal.
Witness = dict[str, Any]


def revisions(*stages: str) -> Witness:
    return {f"the revision of our {stage}": REVISIONS[stage] for stage in stages}


def sketch(*tensors: Tensor) -> list[float]:
    """A few random projections of all the values. Sketches differ about as much as the values."""
    generator, total = torch.Generator().manual_seed(0), torch.zeros(SKETCH_LENGTH).double()
    for tensor in tensors:
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        values = values.detach().cpu().double().flatten().nan_to_num(0, 0, 0)
        values = values * (torch.rand(len(values), generator=generator, dtype=torch.float32) - 0.5)
        total += F.pad(values, (0, -len(values) % SKETCH_LENGTH)).view(-1, SKETCH_LENGTH).sum(0)
    return [float(f"{value:.7g}") for value in total.tolist()]


def weights_witness(weights: Mapping[str, Tensor]) -> Witness:
    """One seed gives weights whose last bit differs between processors, so they are sketched."""
    floats = [weights[name] for name in sorted(weights) if weights[name].is_floating_point()]
    return {"the starting weights": sketch(*floats)}


def value_witness(name: str, value: Any) -> Witness:
    """Of a JSON value, whose floats may be rounded otherwise on another processor."""
    floats: list[float] = []

    def set_aside(text: str) -> int | None:
        if float(text).is_integer():
            return int(float(text))
        floats.append(float(text))
        return None

    rest = json.loads(json.dumps(value), parse_float=set_aside)
    compressed = torch.tensor(floats, dtype=torch.float64).asinh()  # or a large one hides the rest
    return {name: digest(rest), f"the numbers in {name}": sketch(compressed)}


def differences(stored: Witness, now: Witness) -> list[str]:
    """The names of the parts that disagree.

    A part that only one of them has is not compared, so a file from an older release still counts.
    """
    return [name for name in now if name in stored and not _agree(stored[name], now[name])]


def _agree(stored: Any, now: Any) -> bool:
    if _is_sketch(stored) and _is_sketch(now):
        return math.dist(stored, now) <= TOLERANCE * math.hypot(*stored)
    return bool(stored == now)


def _is_sketch(part: Any) -> bool:
    return isinstance(part, list) and [type(value) for value in part] == [float] * SKETCH_LENGTH
