"""Give a layer the same tokens when gradient checkpointing runs it again during backward.

Other passes may come in between, as in TRADES, so the latest draw is not always the right one.
But checkpointing keeps the input of the block or stage that it reruns, and hands the same memory
to the second run. So each draw is filed under that memory, and is freed with it.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

_TRACKER = ModuleTracker()
_DRAWS: WeakKeyDictionary[torch.UntypedStorage, dict[int, Any]] = WeakKeyDictionary()


def note_input(layer: Any, enclosing: nn.Module, args: tuple[Any, ...]) -> None:
    """A pre-hook for each module around `layer` that checkpointing may rerun."""
    if args and is_concrete(args[0]):
        file = draws_for(args[0])  # a stage and its first block may share one
        layer.sampler.filed = (layer.sampler.filed or {}) | {id(file): file}


def drawn_once(layer: Any, draw: Callable[[], Any]) -> Any:
    """A new draw in a forward pass, and that same draw when the pass is rerun during backward."""
    files, layer.sampler.filed = (layer.sampler.filed or {}).values(), None
    if not in_backward():
        drawn = draw()
        for file in files:  # two draws for one input could not be told apart, so neither is kept
            file[id(layer)] = None if id(layer) in file else drawn
        return drawn
    innermost = next((file[id(layer)] for file in reversed(files) if id(layer) in file), None)
    if innermost is None and layer.sampler.mode_of(layer) in ("single", "paired"):
        refuse_new_tokens_in_backward()
    return innermost or draw()


def draws_for(block_input: Tensor) -> dict[int, Any]:
    """The draws that were made for this input, by the id of their layer."""
    return _DRAWS.setdefault(block_input.untyped_storage(), {})


def refuse_new_tokens_in_backward() -> None:
    if in_backward():
        raise RuntimeError(
            "An entangled layer was run again during backward and would draw other tokens. "
            "Checkpoint each block or stage by itself, uncompiled and once for each input, as "
            "timm's set_grad_checkpointing() and Hugging Face's gradient_checkpointing_enable() do."
        )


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
