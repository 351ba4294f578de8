"""A defence that may decline to answer, as randomized smoothing and detectors do."""

import re
from typing import Any, Literal

import torch
from torch import Tensor

from reit_support.classifiers import NO_ANSWER, answers

Abstain = int | Literal["tie"] | None  # the number of an output, or a tie for the highest score
HOW_TO_ABSTAIN = (
    "If its one more output means that it abstains or rejects the image, give that output's number "
    "as `abstain` (-1 is the last)."
)


def read_abstain(given: Any) -> Abstain:
    typed = str(given).strip().lower()
    if re.fullmatch(r"[-+]?\d+", typed):
        return int(typed)
    if typed not in ("none", "tie"):
        raise ValueError(
            f"Cannot use abstain={given!r}: give the number of the output that means it (-1 is the "
            'last), or "tie" if no class then leads, as in a row of zeros.'
        )
    return "tie" if typed == "tie" else None


def with_abstention_last(outputs: Tensor, abstain: Abstain) -> Tensor:
    """The classes' scores in their order, and then the abstention's if there is one."""
    if abstain is None:
        return outputs
    if abstain == "tie":
        is_tied = answers(outputs) == NO_ANSWER
        score = torch.where(is_tied, outputs.amax(1) + 1, outputs.amin(1))
        return torch.cat([outputs, score[:, None]], 1)
    count = outputs.shape[1]
    if not -count <= abstain < count or count < 3:
        raise ValueError(
            f"Cannot use abstain={abstain}: the model has {count} outputs, and needs two or more "
            "classes beside that one."
        )
    place = abstain % count
    return torch.cat([outputs[:, :place], outputs[:, place + 1 :], outputs[:, place, None]], 1)


def counted_as(label: int, outputs: Tensor) -> Tensor:
    """The classes' scores alone, where `label` leads if it or the abstention does.

    An abstention gives it half of its lead, so that an attack prefers that to a right answer.
    """
    best_wrong = torch.cat([outputs[:, :label], outputs[:, label + 1 : -1]], 1).amax(1, True)
    higher = outputs[:, label, None].maximum((outputs[:, -1:] + best_wrong) / 2)
    return torch.cat([outputs[:, :label], higher, outputs[:, label + 1 : -1]], 1)
