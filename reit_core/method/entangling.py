"""`entangle`: check a model's attention layers, and put ReiT's hooks on them."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from reit_core.method import hooks, replay
from reit_core.method.architectures import Attention, attribute, find_attention, left_plain
from reit_core.method.projections import read_projections
from reit_core.method.sampler import Draw, Sampler, TokenSettings, entangled_layers, seed_tokens

Model = TypeVar("Model", bound=nn.Module)
CALIBRATION_KEY = "reit_calibration"  # in the state_dict of a calibrated layer


def entangle(
    model: Model,
    *,
    std: float | Sequence[float | None] = 0.1,
    steps: int | Sequence[int] = 10,
    step_size: float | Sequence[float] = 0.01,
    optimizer: str | Sequence[str] = "sign",
    inference: str | Sequence[str] = "entangled",
    seed: int | None = None,
    renormalize: bool | Sequence[bool] = True,
    bias: bool | Sequence[bool] = True,
) -> Model:
    """Add a random token to each attention layer of a vision transformer, in place.

    train() uses one token. eval() searches `steps` steps for a partner, and picks one of the two
    by a coin. `inference="token"` adds the chosen token itself in place of R, as the authors'
    released code does. `std=0` is the plain model. Without a `seed`, tokens are unpredictable.
    `bias=False` leaves the layer's biases out of the token's k and v.

    A list gives each layer its own value, and a `std` of None leaves that layer as it is. `model`
    may also be a part of a model, such as one block. The state_dict does not change, and a second
    call replaces the settings of the first.

    The defaults are the paper's. Under pretrained weights they can drown the features: follow
    with `calibrate`.
    """
    found = find_attention(model)
    for attention in found:
        if attention.layout is None:
            reason = "is an unknown kind of attention. `register_attention` can describe it"
            raise _refusal(model, attention, reason)
    arguments = {
        "std": std,
        "steps": steps,
        "step_size": step_size,
        "optimizer": optimizer,
        "inference": inference,
        "renormalize": renormalize,
        "bias": bias,
    }
    entangle_layers(model, found, arguments, seed)
    for reason, names in left_plain(model, found).items():
        warnings.warn(f"entangle left {', '.join(names)} plain: {reason}.", stacklevel=2)
    return model


def entangle_layers(
    model: nn.Module, found: list[Attention], arguments: dict[str, Any], seed: int | None
) -> None:
    """Check every layer first, so that a refusal leaves the model untouched."""
    if not found:
        raise ValueError(
            f"Cannot entangle {type(model).__name__}: it has neither the attention of timm's ViT, "
            "Swin, BEiT or EVA, nor that of Hugging Face's or torchvision's ViTs. "
            "`register_attention` can describe another."
        )
    pairs = zip(found, _settings_by_layer(arguments, len(found)), strict=True)
    chosen = [(attention, settings) for attention, settings in pairs if settings is not None]
    for attention, settings in chosen:
        try:
            _require_exact(attention, settings)
        except ValueError as error:
            raise _refusal(model, attention, str(error)) from None
    for attention, settings in chosen:
        if not entangled_layers(attention.module):
            _add_hooks(attention, _stages(model, attention, found))
        _reset(attention, settings)
    peers = entangled_layers(model)
    for layer in peers:
        layer.sampler.peers = peers
    if seed is not None:
        seed_tokens(model, seed)


def _settings_by_layer(arguments: dict[str, Any], count: int) -> list[TokenSettings | None]:
    columns = {}
    for name, given in arguments.items():
        value = given.tolist() if hasattr(given, "tolist") else given  # NumPy's or torch's
        columns[name] = list(value) if isinstance(value, list | tuple) else [value] * count
        if len(columns[name]) != count:
            raise ValueError(f"{name} has {len(value)} values for {count} attention layers.")
    if all(value is None for value in columns["std"]):
        raise ValueError("std must be a number for at least one layer.")
    rows = [{name: column[index] for name, column in columns.items()} for index in range(count)]
    return [None if row["std"] is None else TokenSettings(**row) for row in rows]


def _require_exact(attention: Attention, settings: TokenSettings) -> None:
    layer, layout = attention.module, attention.layout
    assert layout is not None
    for norm in ("q_norm", "k_norm"):
        if not isinstance(getattr(layer, norm, None), nn.Identity | None):
            raise ValueError(f"has {norm} (qk_norm), under which the closed form of S7 fails")
    if not getattr(layer, "batch_first", True):
        raise ValueError("takes its tokens first and its images second")
    if not isinstance(attribute(layer, layout.heads), int):
        raise ValueError(f"has no number of heads in `{layout.heads}`")
    projections = read_projections(layer, layout)
    inner_width = projections.out.shape[1]
    if sum(len(matrix) for matrix in projections.matrices) != 3 * inner_width:
        raise ValueError("has q, k and v of unlike widths")
    if settings.inference == "token" and projections.matrices[0].shape[1] != inner_width:
        raise ValueError('has heads of another width than the token that inference="token" adds')


def _refusal(model: nn.Module, attention: Attention, reason: str) -> ValueError:
    layer = f"{attention.name} ({type(attention.module).__name__})"
    return ValueError(f"Cannot entangle {type(model).__name__}: {layer} {reason}.")


def _add_hooks(attention: Attention, stages: list[nn.Module]) -> None:
    layer, layout, block = attention.module, attention.layout, attention.block
    assert layout is not None
    layer.register_forward_pre_hook(hooks.before_attention, with_kwargs=True)
    layer.register_forward_hook(hooks.after_attention, with_kwargs=True, prepend=True)
    if block is not None:
        for enclosing in (*stages, attribute(block, layout.entry) if layout.entry else block):
            enclosing.register_forward_pre_hook(partial(replay.note_input, layer))


def _stages(model: nn.Module, attention: Attention, found: list[Attention]) -> list[nn.Module]:
    """The modules around a layer's block that checkpointing may rerun, as in MobileViT.

    One that holds every layer is left out. Its input is the user's, and would keep the draws alive.
    """
    path = attention.name.split(".")[:-1]
    names = [".".join(path[:depth]) for depth in range(1, len(path))]
    parts = [name for name in names if not all(a.name.startswith(f"{name}.") for a in found)]
    return [model.get_submodule(name) for name in parts]


def _reset(attention: Attention, settings: TokenSettings) -> None:
    layer, layout = attention.module, attention.layout
    assert layout is not None
    layer.sampler = Sampler(settings, None)
    layer.sampler.layout = layout
    layer.term_scale = 1.0 if layout.scale is None else attribute(layer, layout.scale)
    layer.draw = Draw("off")  # that of the latest call
    layer.mean = None  # set inside token_mode(model, "mean")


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
    if arguments["bias"] is True:  # the default, which version 1 of the checkpoint format lacks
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


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's state_dict without its calibration, which `token_settings` describes."""
    return {k: v for k, v in model.state_dict().items() if not k.endswith(CALIBRATION_KEY)}
