"""Settings that change a model's output, but not the shapes of its weights."""

from typing import Any

import numpy as np
from torch import nn

Design = dict[str, Any]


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
