"""The settings of one layer's token. The defaults are the paper's."""

from dataclasses import dataclass, fields
from typing import Literal

from reit_support.settings import Number, Steps, read_value

Optimizer = Literal["sign", "adam"]
Inference = Literal["entangled", "token"]


@dataclass(frozen=True)
class TokenSettings:
    """`entangle` takes these as its arguments, and a study has a setting for each."""

    std: Number = 0.1  # σ
    steps: Steps = 10  # of the search for r₂
    step_size: Number = 0.01
    optimizer: Optimizer = "sign"
    inference: Inference = "entangled"  # add R, or the token itself
    renormalize: bool = True  # centre r₂ and rescale it to σ after each step
    bias: bool = True  # whether the layer's biases enter the token's k and v

    def __post_init__(self) -> None:
        for field in fields(self):
            value = read_value(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
