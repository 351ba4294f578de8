"""The first release's way to compile a model. `train` uses `FastPass`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch._dynamo
from torch import nn

from reit_core.runtime.progress import notice


@contextmanager
def compiled_blocks(
    model: nn.Module, trial: Callable[[], object], backend: str = "inductor"
) -> Iterator[None]:
    """Compile each transformer block whole. If `trial` then fails, go on eagerly and say so."""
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
