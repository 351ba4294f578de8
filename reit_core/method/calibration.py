"""How large R is beside each layer's own output, and the σ that gives it a wanted size.

This is our addition to the method. A trained model has key biases of any size, which softmax
ignores and R does not, and one σ means something else in each of its layers.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reit_core.method.draws import Draw, inference_tokens, new_stream, normal, pair_width
from reit_core.method.entangle import (
    add_draw,
    entangled_layers,
    layer_input,
    note_calibrations,
    require_tokens,
    token_mode,
)
from reit_support.classifiers import classify
from reit_support.devices import device_of
from reit_support.modes import frozen
from reit_support.seeds import seeded
from reit_support.settings import Positive, read_value

TOKENS = 1024  # for each layer; R has heavy tails, so a few images' own tokens would not do
CHUNK = 16  # images and tokens at a time, so that the terms stay in the cache
DRAWS, NOTABLE_LOSS = 2, 0.1  # for `token_warnings`: passes over the images, and a loss of accuracy


class Calibration(NamedTuple):
    """One layer's sizes, as `term_sizes` gives them, and its new σ."""

    layer: str
    before: float
    after: float
    std: float


def calibrate(model: nn.Module, inputs: Any, ratio: float = 0.05) -> list[Calibration]:
    """Make R, in eval mode, `ratio` times the size of each entangled layer's own output.

    It sets `bias=False` and each layer's σ, and scales the search's step with σ. No weight
    changes, and a layer at σ = 0 stays off. `inputs` is one batch as the model takes it: a tensor,
    or a dict of keyword arguments. Some dozens of typical images are enough.

    The calibration is saved in the model's state_dict, under one more key for each layer, and in
    the config of a Hugging Face model.
    """
    ratio = read_value("ratio", ratio, Positive)
    layers = _noisy_layers(model)
    if not layers:
        raise ValueError("There is no entangled layer with a std above 0. Call `entangle` first.")
    if any(layer.sampler.settings.inference == "token" for layer in layers.values()):
        raise ValueError('`calibrate` sizes R, which inference="token" does not add in eval mode.')
    before = term_sizes(model, inputs)
    with ExitStack() as undo:
        for layer in layers.values():
            undo.callback(setattr, layer.sampler, "settings", layer.sampler.settings)
            layer.sampler.settings = replace(layer.sampler.settings, bias=False)
        for name, size in term_sizes(model, inputs).items():
            if not 0 < size < math.inf:
                raise ValueError(f"Cannot calibrate {name}: its R is {size} times its output.")
            old = layers[name].sampler.settings
            std = _rounded(old.std * math.sqrt(ratio / size))  # without the biases, R grows as σ²
            step_size = _rounded(old.step_size * std / old.std)
            layers[name].sampler.settings = replace(old, std=std, step_size=step_size)
        after = term_sizes(model, inputs)
        undo.pop_all()
    for name in after:
        layers[name].sampler.calibrated = True
    note_calibrations(model)
    return [
        Calibration(name, before[name], after[name], layers[name].sampler.settings.std)
        for name in after
    ]


@torch.no_grad()
def term_sizes(model: nn.Module, inputs: Any) -> dict[str, float]:
    """For each entangled layer, the root mean square of R in eval mode over that of its output.

    Every layer sees the plain model's activations. The model's tokens are not touched.
    """
    sizes: dict[str, float] = {}
    names = {layer: name for name, layer in _noisy_layers(model).items()}

    if not names:
        return sizes

    def measure(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        energy = _term_energy(layer, layer_input(args, kwargs))
        sizes[names[layer]] = (energy / output.float().square().mean()).sqrt().item()

    if not isinstance(inputs, Tensor | Mapping):
        raise ValueError(f"inputs must be a tensor or a dict of them, not {type(inputs).__name__}.")
    device = device_of(model, torch.device("cpu"))
    with ExitStack() as hooks, frozen(model), token_mode(model, "off"), seeded("sizes"):
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(measure, with_kwargs=True))
        if isinstance(inputs, Tensor):
            model(inputs.to(device, copy=True))
        else:
            model(**{k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()})
    require_tokens(model)
    return sizes


def drowning_warnings(model: nn.Module, images: Tensor) -> list[str]:
    """Warn where R is larger than its layer's own output, as it can be on pretrained weights."""
    sizes = term_sizes(model, images)
    drowned = [name for name, size in sizes.items() if size > 1]
    if not drowned:
        return []
    worst = max(drowned, key=sizes.__getitem__)
    return [
        f"In {len(drowned)} of {len(sizes)} layers, the token's term R is larger than the "
        f"attention's own output (up to {sizes[worst]:.3g} times as large, in {worst}). That much "
        "noise can ruin pretrained features. To shrink it, call "
        "reit_core.calibrate(model, images) before training (in a study, use reit_calibrated)."
    ]


@torch.no_grad()
def token_warnings(model: nn.Module, images: Tensor, labels: Tensor) -> list[str]:
    """Warn if the tokens drown a trained model, by comparing its answers with and without them."""

    def answers() -> Tensor:
        with seeded("drowning", model=model):  # the same noise of any other kind
            return torch.stack([classify(model, images).argmax(1) for _ in range(DRAWS)])

    if not _noisy_layers(model) or len(images) < 2:
        return []
    noisy = answers()
    with token_mode(model, "off"):
        plain = answers()
    lost = ((plain == labels).float() - (noisy == labels).float()).mean(0)
    if lost.mean() >= max(NOTABLE_LOSS, 2.5 * lost.std().item() / len(lost) ** 0.5):
        return [
            f"ReiT's tokens cost this model {100 * lost.mean():.0f} points of accuracy on the "
            f"first {len(lost)} images. The method as published needs fine-tuning with its tokens. "
            "To keep what the weights know, call reit_core.calibrate(model, images)."
        ]
    return drowning_warnings(model, images) if (noisy != plain).float().mean() > 1 / 4 else []


def _term_energy(layer: Any, x: Tensor) -> Tensor:
    """The mean square of R, over the rows of x and over tokens that are the same on every call."""
    settings = layer.sampler.settings
    projections = layer.sampler.projections(layer)
    weights = projections.weights(settings.bias)
    count = max(TOKENS, len(x))
    noise = normal(new_stream(0), [1, count, pair_width(x.shape[-1])], x)
    tokens = inference_tokens(noise, [weights], [settings])[0].to(x.dtype)
    total = x.new_zeros((), dtype=torch.float32)
    for rows in torch.arange(count, device=x.device).split(CHUNK):
        nothing = x.new_zeros(len(rows), x.shape[1], len(projections.out))
        term = add_draw(layer, x[rows % len(x)], nothing, Draw(settings.inference, tokens[rows]))
        total += term.float().square().mean() * len(rows) / count
    return total


def _rounded(value: float) -> float:
    """Three digits, so that another machine finds the same settings and can resume a run."""
    return float(f"{value:.3g}")


def _noisy_layers(model: nn.Module) -> dict[str, Any]:
    layers = [layer for layer in entangled_layers(model) if layer.sampler.settings.std > 0]
    return {name: module for name, module in model.named_modules() if module in layers}
