"""`entangle`: the token layer inside timm's attention, with timm's own forward code."""

import copy
import math
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.swin_transformer import SwinTransformerBlock, WindowAttention
from torch import Tensor, nn

from reit_core.method.sampler import Draw, Sampler, TokenSettings

Model = TypeVar("Model", bound=nn.Module)


class _Spliced:
    """Stands in for `self` during one call of timm's forward, and adds R just before `proj`."""

    def __init__(self, layer: Any, draw: Draw) -> None:
        self.layer, self.draw = layer, draw

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def qkv(self, x: Tensor) -> Tensor:
        self.projected = self.layer.qkv(x)
        return self.projected

    def proj(self, attended: Tensor) -> Tensor:
        layer, (kind, values) = self.layer, self.draw
        if kind == "token":
            return layer.proj(attended + values[:, None])
        rows, tokens, width = attended.shape
        heads, qkv, scale = layer.num_heads, layer.qkv, layer.term_scale
        q = self.projected.view(rows, tokens, 3, heads, -1).select(2, 0)  # (B, N, H, D)
        attended = attended.reshape(q.shape)
        if kind == "mean":
            attended = attended.add(torch.einsum("bnhd,hde->bnhe", q, values), alpha=scale)
        else:
            _, k, v = F.linear(values, qkv.weight, qkv.bias).view(rows, 3, heads, -1).chunk(3, 1)
            attended = attended.addcmul((q * k).sum(-1, True, dtype=q.dtype), v, value=scale)
        return layer.proj(attended.reshape(rows, tokens, width))


class _Entangled:
    stock: Any  # the timm class
    sampler: Sampler
    term_scale: float
    draw: Draw | None = None  # set for the length of one forward pass
    mean: Draw | None = None  # set inside token_mode(model, "mean")

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        draw = self.draw
        # A block called by itself has no tokens yet, and an unusual input size has too few.
        if draw is None or (draw is not self.mean and _misfits(draw, x)):
            (draw,) = self.sampler.draw([self], [len(x)])
            if self.draw is not None:
                self.draw = draw
        layer = self if draw.kind == "off" else _Spliced(self, draw)
        return self.stock.forward(layer, x, *args, **kwargs)


def _misfits(draw: Draw, x: Tensor) -> bool:
    return draw.kind in ("entangled", "token") and draw.values.shape[0] != x.shape[0]


class EntangledAttention(_Entangled, Attention):
    """II-ReSA in ViT and DeiT."""

    stock = Attention


class EntangledWindowAttention(_Entangled, WindowAttention):
    """II-ReSA in Swin: one token per window."""

    stock = WindowAttention


_ENTANGLED = {cls.stock: cls for cls in (EntangledAttention, EntangledWindowAttention)}


def entangle(
    model: Model,
    *,
    std: float = 0.1,
    steps: int = 10,
    step_size: float = 0.01,
    optimizer: str = "sign",
    inference: str = "entangled",
    seed: int | None = None,
    renormalize: bool = True,
) -> Model:
    """Add a random token to each attention layer of a timm ViT, DeiT or Swin, in place.

    train() uses one token. eval() searches `steps` steps for a partner, and picks one of the two
    by a coin. `inference="token"` adds the chosen token itself in place of R, as the authors'
    released code does. `std=0` is the plain model. Without a `seed`, tokens are unpredictable.
    The state_dict does not change, and a second call replaces the settings of the first.
    Train afterwards: under weights that never saw it, R can drown the features.
    """
    settings = TokenSettings(std, steps, step_size, optimizer, inference, renormalize)
    layers = _attention_layers(model, settings)
    sampler = Sampler(settings, seed)
    for layer in layers:
        layer.__class__ = _ENTANGLED.get(type(layer), type(layer))
        layer.sampler = sampler
        layer.term_scale = layer.scale if isinstance(layer, WindowAttention) else 1.0
    for host in model.modules():
        # Paths, not modules, so that the call follows a block that is later replaced or removed.
        paths = [name.split(".") for name, m in host.named_modules() if isinstance(m, _Entangled)]
        for method in ("forward_features", "forward_intermediates"):
            if paths and hasattr(type(host), method):
                setattr(host, method, partial(_call_with_tokens, host, paths, method))
    return model


def _attention_layers(model: nn.Module, settings: TokenSettings) -> list[Any]:
    layers = []
    for name, module in model.named_modules():
        known = type(module) in _ENTANGLED or isinstance(module, _Entangled)
        if not known and not hasattr(module, "qkv"):
            continue
        reason = _obstacle(module, settings) if known else "is an unknown kind of attention"
        if reason:
            layer = f"{name} ({type(module).__name__})"
            raise ValueError(f"Cannot entangle {type(model).__name__}: {layer} {reason}.")
        layers.append(module)
    if not layers:
        raise ValueError(
            f"Cannot entangle {type(model).__name__}: it has neither timm's standard Attention "
            "nor Swin's WindowAttention."
        )
    return layers


def _obstacle(layer: Any, settings: TokenSettings) -> str | None:
    for norm in ("q_norm", "k_norm"):
        if not isinstance(getattr(layer, norm, nn.Identity()), nn.Identity):
            return f"has {norm} (qk_norm), under which the closed form of S7 does not hold"
    if type(layer.qkv).forward is not nn.Linear.forward:
        return f"has a {type(layer.qkv).__name__} as qkv, where the closed form needs an nn.Linear"
    if settings.inference == "token" and layer.qkv.out_features != 3 * layer.qkv.in_features:
        return 'has heads of another width than its input, which inference="token" cannot add to'
    return None


def _call_with_tokens(host: Any, paths: list[list[str]], method: str, *args: Any, **kw: Any) -> Any:
    """Draw every layer's tokens before the first block runs, and keep them for this call only."""
    host, layers = _draw_for_call(host, paths, args[0] if args else kw.get("x"))
    try:
        return getattr(type(host), method)(host, *args, **kw)
    finally:
        for layer in layers:
            vars(layer)["draw"] = None


@torch.compiler.disable
def _draw_for_call(host: Any, paths: list[list[str]], images: Any) -> tuple[Any, list[Any]]:
    """The module to run, and the layers that must forget their tokens afterwards."""
    chains = _chains(host, paths)
    # Checkpointing runs blocks again during backward, maybe after other calls. Such a call gets
    # module objects of its own, which share the weights and keep this call's tokens.
    private = torch.is_grad_enabled() and any(
        vars(module).get("grad_checkpointing") for chain in chains for module in chain
    )
    if private:
        host = _copy_modules(host)
        chains = _chains(host, paths)
    layers = [chain[-1] for chain in chains]
    batch = len(images) if isinstance(images, Tensor) else 1
    rows = [batch * _windows(chain[-2]) for chain in chains]
    for layer, draw in zip(layers, layers[0].sampler.draw(layers, rows), strict=True):
        vars(layer)["draw"] = draw  # Module.__setattr__ is slow enough to show at batch 1
    return host, [] if private else layers


def _chains(host: Any, paths: list[list[str]]) -> list[list[Any]]:
    """For each entangled layer, the modules from `host` down to it."""
    chains = []
    for path in paths:
        chain = [host]
        for name in path:
            chain.append(getattr(chain[-1], "_modules", {}).get(name))
        if isinstance(chain[-1], _Entangled):
            chains.append(chain)
    return chains


def _windows(block: nn.Module) -> int:
    if not isinstance(block, SwinTransformerBlock):
        return 1
    sides = zip(block.input_resolution, block.window_size, strict=True)  # type: ignore[arg-type]
    return math.prod(math.ceil(side / window) for side, window in sides)


def _copy_modules(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    twin._modules = {
        name: None if child is None else _copy_modules(child)
        for name, child in module._modules.items()
    }
    return twin
