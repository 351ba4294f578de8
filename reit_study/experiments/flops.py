"""Multiply-adds for one image: as Table S2 counts them, and in full."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from timm.models.swin_transformer import WindowAttention
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from reit_core.acceleration.fixed_pass import FixedPass
from reit_core.method.entangle import entangled_layers, token_mode
from reit_support.seeds import seeded


def paper_count(model: nn.Module, image: Tensor) -> int:
    """The count that gives Table S2. It has no attention products, no R and no search."""
    total = 0
    entangled = entangled_layers(model)

    def count(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal total
        if isinstance(module, nn.Linear | nn.Conv2d):
            total += output.numel() * module.weight[0].numel()
        elif isinstance(module, nn.LayerNorm):
            total += 4 * output.numel()
        elif isinstance(module, WindowAttention):
            windows, tokens, _ = inputs[0].shape
            total += windows * module.num_heads * tokens * (3 * tokens - 1)  # softmax
        if module in entangled:
            matrices = module.sampler.projections(module).matrices  # each token passes them all
            total += len(inputs[0]) * sum(matrix.numel() for matrix in matrices)

    with ExitStack() as hooks, torch.no_grad(), token_mode(model, "off"):
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(count))
        model(image[None])
    return total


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
