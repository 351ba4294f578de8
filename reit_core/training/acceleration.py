"""The precision of training, and compiling block by block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch._dynamo
from torch import nn

from reit_core.runtime.progress import notice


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


@contextmanager
def compiled_blocks(
    model: nn.Module, trial: Callable[[], object], backend: str = "inductor"
) -> Iterator[None]:
    """Compile each transformer block whole. If `trial` then fails, go on eagerly and say so.

    For a loop of your own. `train` uses `FastPass`, which compiles the whole pass and checks it.
    """
    blocks = [module for module in model.modules() if "attn" in module._modules]
    with ExitStack() as undo:
        # Swin's blocks differ in shape, shift and drop rate, and each is run frozen and trainable.
        undo.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        for block in blocks:
            block.compile(fullgraph=True, dynamic=False, backend=backend)
            undo.callback(setattr, block, "_compiled_call_impl", None)
        try:
            trial()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers fail in many ways; a real fault recurs eagerly
            undo.close()
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            notice(f"torch.compile failed ({cause}). Training goes on without it.")
        yield
