"""Faster float32 linear layers on a CPU, where oneDNN is clearly faster than MKL.

torch sends matrix products to MKL, which reaches half of the peak on AMD's Zen 5. It sends
convolutions to oneDNN, and a linear layer is a 1 × 1 convolution over the tokens.
"""

import timeit
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reit_support.classifiers import classify

SMALLEST_MATRIX = 2**15  # weights. Below that, oneDNN's overhead outweighs its speed.
FEWEST_IMAGES = 16  # with fewer, torch may hand the convolution to MKL after all
CLEAR_GAIN = 1.3  # so that one machine always makes the same choice


def convolved_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x (images, N, C). Its channels stay last, so nothing is copied."""
    return F.conv2d(x[:, :, None].movedim(3, 1), weight[:, :, None, None], bias)[..., 0].mT


class _Convolving(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            x, weight, *_ = args
            if x.ndim == 3 and len(x) >= FEWEST_IMAGES and _is_large(weight):
                func = convolved_linear
        return func(*args, **kwargs or {})


def _is_large(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_MATRIX


def convolving_pass(model: nn.Module, images: Tensor) -> Tensor:
    with _Convolving():
        return classify(model, images)


def product_rate(linear: Callable[..., Tensor]) -> float:
    """The operations that `linear` does in a second on one of DeiT-T's layers, at its best."""
    x, weight = (torch.ones(shape, dtype=torch.float32) for shape in ((32, 65, 192), (768, 192)))
    seconds = min(timeit.repeat(partial(linear, x, weight), number=1, repeat=10))
    return 2 * x.numel() * len(weight) / seconds


@cache
def _onednn_is_faster(threads: int) -> bool:
    return product_rate(convolved_linear) > CLEAR_GAIN * product_rate(F.linear)


def gains_from_convolving(model: nn.Module) -> bool:
    layers = (module for module in model.modules() if type(module) is nn.Linear)
    has_large_layers = any(_is_large(layer.weight) for layer in layers)
    return has_large_layers and _onednn_is_faster(torch.get_num_threads())
