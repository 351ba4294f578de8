"""Training in bf16: when it is used, and the attention that suits it on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch._dynamo
from torch import nn


def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    # Older GPUs only emulate bf16.
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def unfused_attention(model: nn.Module) -> Iterator[None]:
    """Compute timm's attention as plain matrix products for the length of a `with` block.

    On a CPU the fused kernel's gradient is slow in bf16. DeiT-T trains 1.8 times as fast without.
    """
    with ExitStack() as undo:
        for module in model.modules():
            if getattr(module, "fused_attn", False):
                module.fused_attn = False  # type: ignore[assignment]
                undo.callback(setattr, module, "fused_attn", True)
        yield
