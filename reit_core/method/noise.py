"""A stream of Gaussian noise that is the model's own, and that torch.compile can pass through.

Attacks reseed torch's global generator, under which a model would replay its noise. A compiled
graph can hold no torch.Generator. So a stream's state is one integer, and drawing is an operator
that the compiler does not look into.
"""

from functools import cache

import torch
from torch import Tensor

from reit_core.method.replay import is_concrete, refuse_new_tokens_in_backward


def new_stream(seed: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(seed % 2**63, device="cpu")


def normal(stream: Tensor, shape: list[int], like: Tensor) -> Tensor:
    """Standard normal values on the device of `like`, in float32 or better."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    if torch.compiler.is_exporting():  # an exported program must run without this package
        return torch.randn(shape, dtype=dtype, device=like.device)
    if like.is_meta:
        return like.new_empty(shape, dtype=dtype)
    # An operator's dispatch takes as long as the drawing.
    draw = _draw if is_concrete(like) else torch.ops.reit.normal
    return draw(stream, shape, dtype, like.device)


@cache
def _generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device)


def _draw(stream: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    refuse_new_tokens_in_backward()
    state = stream.numpy()  # on the host, so no GPU is awaited
    seed = int(state)
    state[()] = (6364136223846793005 * seed + 1442695040888963407) % 2**63  # Knuth's generator
    generator = _generator(device).manual_seed(seed)
    return torch.randn(shape, dtype=dtype, device=device, generator=generator)


_operator = torch.library.custom_op("reit::normal", _draw, mutates_args=("stream",))


@_operator.register_fake
def _(stream: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
