"""`entangle`: R added in a hook on each attention module, whose own forward runs untouched."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_core.method import replay
from reit_core.method.architectures import Attention, attribute, find_attention
from reit_core.method.drawing import draw
from reit_core.method.mean_field import mean_term
from reit_core.method.pairs import autocasts
from reit_core.method.projections import read_projections
from reit_core.method.sampler import Draw, Sampler, TokenSettings, entangled_layers, seed_tokens
from reit_core.method.tokens import add_term, factors

Model = TypeVar("Model", bound=nn.Module)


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
        _install(attention, settings)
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


def _install(attention: Attention, settings: TokenSettings) -> None:
    layer, layout = attention.module, attention.layout
    assert layout is not None
    if not entangled_layers(layer):
        layer.register_forward_pre_hook(_draw_tokens, with_kwargs=True)
        layer.register_forward_hook(_add_to_output, with_kwargs=True, prepend=True)
        if attention.block is not None:
            entry = attribute(attention.block, layout.entry) if layout.entry else attention.block
            entry.register_forward_pre_hook(partial(_enter_block, layer))
    layer.sampler = Sampler(settings, None)
    layer.sampler.layout = layout
    layer.term_scale = 1.0 if layout.scale is None else attribute(layer, layout.scale)
    layer.draw = Draw("off")  # that of the latest call; a later pre-hook may replace it
    layer.mean = None  # set inside token_mode(model, "mean")


def layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()))


def _enter_block(layer: Any, block: nn.Module, args: tuple[Any, ...]) -> None:
    if args and replay.is_concrete(args[0]):
        layer.sampler.filed = replay.draws_for(args[0])


def _draw_tokens(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    x, sampler = layer_input(args, kwargs), layer.sampler
    if isinstance(x, torch.fx.Proxy) and sampler.mode_of(layer) != "off":
        raise RuntimeError(
            "torch.fx cannot trace an entangled model's random tokens. Use hooks (in timm, "
            'method="hook") or torch.export, or trace inside token_mode(model, "off").'
        )
    if torch.compiler.is_exporting():
        return
    if torch.compiler.is_compiling():
        layer.draw = draw(layer, x)
        return
    filed, sampler.filed = sampler.filed, None
    if replay.in_backward():
        drawn = (filed or {}).get(id(layer))
        if drawn is None and sampler.mode_of(layer) in ("single", "paired"):
            replay.refuse_new_tokens_in_backward()
        drawn = drawn or draw(layer, x)
    else:
        drawn = draw(layer, x)
        if filed is not None:  # two draws for one input could not be told apart
            filed[id(layer)] = None if id(layer) in filed else drawn
    vars(layer)["draw"] = drawn  # Module.__setattr__ is slow enough to show at batch 1


def _add_to_output(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    x = layer_input(args, kwargs)
    drawn = draw(layer, x) if torch.compiler.is_exporting() else layer.draw
    if drawn.kind == "off":
        return None
    if isinstance(output, tuple):
        return (with_draw(layer, x, output[0], drawn), *output[1:])
    return with_draw(layer, x, output, drawn)


def with_draw(layer: Any, x: Tensor, output: Tensor, drawn: Draw) -> Tensor:
    """The attention module's `output` for x, plus what `drawn` stands for."""
    if x.ndim != 3 or output.ndim != 3:
        shapes = f"takes {tuple(x.shape)} and returns {tuple(output.shape)}"
        raise ValueError(f"An entangled {type(layer).__name__} {shapes}, not (images, N, C).")
    # Without autograd or autocast nothing else needs the output as it was, which spares a copy.
    in_place = not torch.is_grad_enabled() and not autocasts(x) and replay.is_concrete(x)
    if drawn.kind == "entangled" and drawn.factors is not None and not _is_learning(layer):
        return add_term(output, x, drawn.factors, layer.term_scale, in_place)
    projections = layer.sampler.projections(layer)
    if drawn.kind == "token":
        return output + F.linear(drawn.values, projections.out)[:, None]
    weights = projections.weights(layer.sampler.settings.bias)
    if drawn.kind == "mean":
        mean = mean_term(x, weights, projections.out, drawn.values)
        return output.add(mean, alpha=layer.term_scale)
    term = factors(weights, projections.out, drawn.values)
    return add_term(output, x, term, layer.term_scale, in_place)


def _is_learning(layer: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters())
