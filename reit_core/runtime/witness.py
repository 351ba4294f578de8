"""Witnesses, which decide whether a stored result may be reused.

A witness is a small piece of the work, such as a model's logits on a few images. It is stored with
the result and computed again before each reuse, so it shows an edit however the edit was made.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Raise a stage's number when a change to it alters what a seed gives. Stored results that depend
# on that stage are then computed again.
REVISIONS = {"layer": 1, "trainer": 1, "attack": 1}

TOLERANCE = 1e-4  # relative. It allows for float32's rounding on another processor.
SKETCH_LENGTH = 8

# Each part is named as a message would name it, such as "the model's logits". A list is a sketch,
# and is compared with the tolerance. Any other JSON value must be equal.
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


def differences(stored: Witness, now: Witness) -> list[str]:
    """The names of the parts that disagree.

    A part that only one of them has is not compared, so a file from an older release still counts.
    """
    return [name for name in now if name in stored and not _agree(stored[name], now[name])]


def _agree(stored: Any, now: Any) -> bool:
    if isinstance(stored, list) and isinstance(now, list) and len(stored) == len(now):
        return math.dist(stored, now) <= TOLERANCE * math.hypot(*stored)
    return bool(stored == now)
