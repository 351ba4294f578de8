"""Under gradient checkpointing, a block runs again during backward and needs the same tokens.

Other passes may come in between, as in TRADES. But checkpointing keeps the block's input, and
hands the same memory to the second run. So each draw is filed under that memory, and goes with it.
"""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_TRACKER = ModuleTracker()


@cache  # a global's contents would count in the fingerprint of this code
def _draws() -> WeakKeyDictionary[torch.UntypedStorage, dict[int, Any]]:
    return WeakKeyDictionary()


def in_backward() -> bool:
    return _TRACKER.is_bw


def is_concrete(x: Any) -> bool:
    """Whether `x` has memory of its own, unlike the tensors of a compiler or of torch.func."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    try:
        x.untyped_storage()
    except NotImplementedError:
        return False
    return True


def draws_for(block_input: Tensor) -> dict[int, Any]:
    """The draws that were made for this input, by the id of their layer."""
    return _draws().setdefault(block_input.untyped_storage(), {})


def refuse_new_tokens_in_backward() -> None:
    if in_backward():
        raise RuntimeError(
            "An entangled layer was run again during backward and would draw other tokens. "
            "Checkpoint each block by itself, uncompiled and once for each input, as timm's "
            "set_grad_checkpointing() and Hugging Face's gradient_checkpointing_enable() do."
        )
