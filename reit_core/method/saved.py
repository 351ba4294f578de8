"""A model's token settings as plain values, for a checkpoint or a key."""

from dataclasses import asdict, replace
from typing import Any

from torch import nn

from reit_core.method.architectures import find_attention
from reit_core.method.layer import entangle_layers
from reit_core.method.sampler import entangled_layers


def token_settings(model: nn.Module) -> dict[str, Any] | None:
    """The arguments under which `entangle` gives this model, or None for a plain one.

    A value that differs between the layers is a list, and a plain layer has a `std` of None.
    """
    entangled = entangled_layers(model)
    if not entangled:
        return None
    plain = asdict(entangled[0].sampler.settings) | {"std": None}
    layers = [found.module for found in find_attention(model) if found.layout is not None]
    rows = [asdict(layer.sampler.settings) if layer in entangled else plain for layer in layers]
    arguments = {}
    for name in plain:
        values = [row[name] for row in rows]
        arguments[name] = values[0] if len(set(values)) == 1 else values
    if arguments["bias"] is True:  # so that the published method reads as in format version 1
        del arguments["bias"]
    return arguments


def restore_token_settings(
    model: nn.Module, saved: dict[str, Any] | None, seed: int | None
) -> None:
    """Entangle `model` as the one that `token_settings` described."""
    if saved is None:
        return
    for layer in entangled_layers(model):  # one that was plain when it was saved adds nothing
        layer.sampler.settings = replace(layer.sampler.settings, std=0)
    known = [found for found in find_attention(model) if found.layout is not None]
    entangle_layers(model, known, saved, seed)
