"""Find out what a model looks like, before its weights are loaded or take any memory.

A model's design is those of its settings that change its output but not the shapes of its weights,
such as the number of heads. Weights load into a model of another design without any error.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

Design = dict[str, Any]
_INITIALISING = {"uniform_", "normal_", "erfinv_", "mul_", "add_", "clamp_"}


def design_of(modules: dict[str, nn.Module]) -> Design:
    """The heads and activations of these modules, under keys that a message can quote."""
    design: Design = {}
    for path, module in modules.items():
        for attribute in ("num_heads", "num_attention_heads"):  # timm's name, and transformers'
            if isinstance(heads := vars(module).get(attribute), int):
                design[f"the number of heads (num_heads) of {path}"] = heads
        if path.endswith(".act"):
            design[f"the activation (act_layer) {path}"] = type(module).__name__
    return design


def first_difference(saved: Design, built: Design) -> str | None:
    for key, value in saved.items():
        if key in built and not _agree(value, built[key]):
            return f"{key} is {value} for the saved weights, and {built[key]} in the model"
    return None


def _agree(first: Any, second: Any) -> bool:
    if isinstance(first, list) and len(first) == len(second):
        return np.allclose(first, second, rtol=0.01)  # half precision rounds a normalisation
    return first == second


class _SkipInitialising(TorchFunctionMode):
    """Initialising a weight does nothing on the meta device, yet takes most of a build's time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and getattr(func, "__name__", None) in _INITIALISING and args[0].is_meta:
            return args[0]
        return func(*args, **(kwargs or {}))


@contextmanager
def shapes_only() -> Iterator[None]:
    """A model that is built in this block has the shapes of its weights, and no values."""
    with torch.device("meta"), _SkipInitialising():
        yield
