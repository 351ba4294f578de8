"""All the multiply-adds of one image's pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from reit_core.acceleration.fixed_pass import FixedPass
from reit_core.method.entangle import token_mode
from reit_support.seeds import seeded


def matrix_count(model: Callable[[Tensor], Any], image: Tensor) -> int:
    """The multiply-adds of every matrix product and convolution that one pass really runs."""
    # Fused attention would count as nothing.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(image[None])
    return counter.get_total_flops() // 2


def full_count(model: nn.Module, image: Tensor) -> int:
    """`matrix_count` of inference with R and the search, which here runs for every token.

    That is the pass of fixed shape. A CPU spares the search for the tokens whose coin keeps r₁.
    """
    with torch.no_grad(), token_mode(model, "paired"), seeded("count", model=model):
        fixed = FixedPass(model, image[None])
        return matrix_count(partial(fixed, noise=fixed.draw()), image)
