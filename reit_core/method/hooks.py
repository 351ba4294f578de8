"""The two hooks that run layer.py around an attention module, whose own forward is untouched."""

from typing import Any

import torch

from reit_core.method import replay
from reit_core.method.fast_draws import draw
from reit_core.method.layer import add_draw
from reit_core.method.sampler import is_exporting


def before_attention(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Set `layer.draw`. A pre-hook that is registered later may read it or replace it."""
    x, sampler = layer_input(args, kwargs), layer.sampler
    if isinstance(x, torch.fx.Proxy) and sampler.mode_of(layer) != "off":
        raise RuntimeError(
            "torch.fx cannot trace an entangled model's random tokens. Use hooks (in timm, "
            'method="hook") or torch.export, or trace inside token_mode(model, "off").'
        )
    if is_exporting():  # which allows no tensor to be kept on a module
        return
    if torch.compiler.is_compiling():
        layer.draw = draw(layer, x)
    else:  # Module.__setattr__ is slow enough to show at batch 1
        vars(layer)["draw"] = replay.drawn_once(layer, lambda: draw(layer, x))


def after_attention(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """Add the draw to the module's output, which may be the first of a tuple."""
    x = layer_input(args, kwargs)
    drawn = draw(layer, x) if is_exporting() else layer.draw
    if drawn.kind == "off":
        return None
    output = result[0] if isinstance(result, tuple) else result
    if x.ndim != 3 or output.ndim != 3:
        shapes = f"takes {tuple(x.shape)} and returns {tuple(output.shape)}"
        raise ValueError(f"An entangled {type(layer).__name__} {shapes}, not (images, N, C).")
    output = add_draw(layer, x, output, drawn)
    return (output, *result[1:]) if isinstance(result, tuple) else output


def layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()))
