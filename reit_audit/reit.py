"""All that the audit knows about ReiT: its mean field, and a compiled pass that can draw tokens.

Everything here also works on a model without entangled layers. The token generators need no code
of their own, because `seeded(..., model=model)` finds them as it finds any other generator.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from reit_core.acceleration.fast_pass import FastPass, wants_compile
from reit_core.method.calibration import token_warnings as token_warnings
from reit_core.method.entangle import entangled_layers, expectations, in_token_mode, token_mode
from reit_core.method.entangle import require_tokens as require_tokens

Pass = Callable[[Tensor], Tensor]  # from images to logits


def is_entangled(model: nn.Module) -> bool:
    return bool(entangled_layers(model))


def without_tokens(model: nn.Module) -> AbstractContextManager[None]:
    """Switch the random tokens off for the length of a `with` block."""
    return token_mode(model, "off")


def mean_field_of(model: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """A function whose `with` block replaces each layer's random term by its expectation.

    The expectations are computed once, here, so that one compiled pass serves every block.
    """
    return partial(in_token_mode, model, "mean", expectations(model))


def search_pass(
    model: nn.Module, batch_size: int, device: torch.device, compile: bool | None
) -> Pass | None:
    """The compiled pass for the attacks' searches, or None if they use the model's own."""
    return FastPass(model, batch_size) if wants_compile(compile, device) else None
