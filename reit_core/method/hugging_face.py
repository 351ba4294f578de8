"""A calibration in a Hugging Face config, which `save_pretrained` writes beside the weights.

`from_pretrained` builds a plain model and loads it in one call, so the calibration in the
state_dict finds no entangled layer. `entangle` reads it from the config instead.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

KEY = "reit_calibration"  # for each attention layer, its σ and its step size, or None


class _Noted(list[Any]):
    """Written by this process. A plain list has come from a file."""


def place_in_config(layers: Sequence[nn.Module]) -> dict[nn.Module, int]:
    """Each layer's number, if these are all the attention layers of their Hugging Face model."""
    places: dict[nn.Module, int] = {}
    for config, own in _by_config(layers):
        if len(own) == config.num_hidden_layers:
            places |= {layer: place for place, layer in enumerate(own)}
    return places


def note_calibration(layer: Any) -> None:
    """Bring the config up to date with an entangled layer."""
    config, sampler = _config_of(layer), layer.sampler
    if sampler.place is None or not (sampler.calibrated or hasattr(config, KEY)):
        return
    entries = _Noted(getattr(config, KEY, [None] * config.num_hidden_layers))
    settings = sampler.settings
    entries[sampler.place] = [settings.std, settings.step_size] if sampler.calibrated else None
    setattr(config, KEY, entries)


def saved_calibration(layers: Sequence[nn.Module]) -> dict[nn.Module, list[float] | None]:
    """What `from_pretrained` has read for these layers. None is a layer that had no token."""
    saved: dict[nn.Module, list[float] | None] = {}
    for config, own in _by_config(layers):
        entries = getattr(config, KEY, None)
        if type(entries) is not list or not any(entries):
            continue
        if len(entries) != len(own):
            raise ValueError(
                f"The model was saved with a calibration of {len(entries)} layers, and these are "
                f"{len(own)}. Call `entangle` on the whole model, or give a std to do without it."
            )
        saved |= dict(zip(own, entries, strict=True))
    return saved


def _by_config(layers: Sequence[nn.Module]) -> list[tuple[Any, list[nn.Module]]]:
    configs = {id(config): config for config in map(_config_of, layers) if config is not None}
    return [(each, [m for m in layers if _config_of(m) is each]) for each in configs.values()]


def _config_of(layer: nn.Module) -> Any:
    held = (vars(module).get("config") for module in layer.modules())
    return next((config for config in held if hasattr(config, "save_pretrained")), None)
