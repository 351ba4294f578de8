"""`token_mode`, and the mean field: the fixed model that adds each layer's expected term."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.method.layer import search
from reit_core.method.sampler import Draw, TokenSettings, entangled_layers, new_stream, normal
from reit_core.method.tokens import Weights

MODES = ("paired", "single", "mean", "off")
MEAN_FIELD_SAMPLES = 4096  # searches, as r₂'s expectation has no closed form


@contextmanager
def token_mode(model: nn.Module, mode: str) -> Iterator[None]:
    """Fix what the layers add, whatever train() and eval() say. A plain model is left alone.

    "paired" is inference, "single" is training's one token, and "off" adds nothing. "mean" is a
    fixed model that adds the expectation of "paired", or of an enclosing "single", taken from
    the weights as they are on entry.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
    layers = entangled_layers(model)
    means = expectations(model) if mode == "mean" else [layer.mean for layer in layers]
    with layers_in_modes(layers, [mode] * len(layers), means):
        yield


@contextmanager
def mean_mode(model: nn.Module, means: list[Draw]) -> Iterator[None]:
    """token_mode(model, "mean") with `expectations` that were taken before."""
    with layers_in_modes(entangled_layers(model), ["mean"] * len(means), means):
        yield


@contextmanager
def layers_in_modes(layers: list[Any], modes: list[str], means: list[Draw]) -> Iterator[None]:
    before = [(layer.sampler.mode, layer.mean) for layer in layers]
    for layer, mode, mean in zip(layers, modes, means, strict=True):
        layer.sampler.mode, layer.mean = mode, mean
    try:
        yield
    finally:
        for layer, (mode, mean) in zip(layers, before, strict=True):
            layer.sampler.mode, layer.mean = mode, mean


def expectations(model: nn.Module) -> list[Draw]:
    """What each entangled layer would add inside token_mode(model, "mean")."""
    return [expectation(layer.sampler, layer) for layer in entangled_layers(model)]


@torch.no_grad()
def expectation(sampler: Any, layer: Any) -> Draw:
    """The mean of what `layer` adds at inference, or with one token if that is its mode."""
    settings = sampler.settings
    if sampler.mode == "mean":
        return layer.mean
    if sampler.mode == "off" or settings.std == 0:
        return Draw("off")
    weights = sampler.projections(layer).weights(settings.bias)
    if sampler.mode == "single":
        return Draw("mean", expected_single(weights, settings))
    if settings.inference == "token":
        return Draw("token", expected_token(weights, settings))
    return Draw("mean", expected_pair(weights, settings))


def expected_single(weights: Weights, settings: TokenSettings) -> Tensor:
    """The mean of k vᵀ for one Gaussian token, (H, D, D)."""
    return settings.std**2 * weights.k @ weights.v.mT + weights.k_bias.mT @ weights.v_bias


def expected_pair(weights: Weights, settings: TokenSettings) -> Tensor:
    """The mean of k vᵀ at inference: exact for r₁, and sampled for r₂."""
    r2 = _searched(weights, settings)
    k = r2 @ weights.k.mT + weights.k_bias
    v = r2 @ weights.v.mT + weights.v_bias
    return (expected_single(weights, settings) + k.mT @ v / MEAN_FIELD_SAMPLES) / 2


def expected_token(weights: Weights, settings: TokenSettings) -> Tensor:
    """The mean of the chosen token, (1, C). That of r₁ is zero."""
    return _searched(weights, settings).mean(0, keepdim=True) / 2


@torch.no_grad()
def _searched(weights: Weights, settings: TokenSettings) -> Tensor:
    # A stream of its own, so that the mean field is the same model on every call.
    noise = normal(new_stream(0), [2, 1, MEAN_FIELD_SAMPLES, weights.q.shape[-1]], weights.q)
    r1, r2 = settings.std * noise
    return search(r1, r2, [weights], [settings])[0].to(weights.q.dtype)
