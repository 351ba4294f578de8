"""A model's token settings as plain values, for a checkpoint or a key."""

from dataclasses import asdict
from typing import Any

from torch import nn

from reit_core.method.layer import entangle
from reit_core.method.sampler import entangled_layers


def token_settings(model: nn.Module) -> dict[str, Any] | None:
    """The arguments that `entangle` was given, or None for a plain model."""
    layers = entangled_layers(model)
    return asdict(layers[0].sampler.settings) if layers else None


def restore_token_settings(
    model: nn.Module, saved: dict[str, Any] | None, seed: int | None
) -> None:
    """Entangle `model` as the one that `token_settings` described."""
    if saved is not None:
        entangle(model, **saved, seed=seed)
