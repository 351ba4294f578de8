"""ReiT's layer, to be read beside the paper. Every entangled model runs these functions.

Just before an attention module runs, `draw_token` picks a token r for each image. Just after it,
`add_draw` returns output + R(x, r). tokens.py has the algebra of R and of the search.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_core.method.replay import is_concrete
from reit_core.method.sampler import Draw, TokenSettings
from reit_core.method.tokens import Opposition, Weights, add_term, factors, mean_term


def draw_token(
    noise: Tensor, layers: Sequence[Weights], settings: Sequence[TokenSettings], training: bool
) -> Tensor:
    """The token r, of shape (L, B, C), for B images in each of L layers of one shape.

    `noise` is standard normal. It has C values for each token in training, and 2C + 1 at inference.
    """
    std = _by_layer([each.std for each in settings], noise)
    if training:
        return std * noise  # r₁ ~ N(0, σ²)
    r1, r2 = (std * noise[..., :-1]).chunk(2, dim=-1)  # two draws from N(0, σ²)
    r2 = search(r1, r2, layers, settings)  # S1–S7: turn r₂'s input gradient against r₁'s
    coin = noise[..., -1:] > 0
    return torch.where(coin, r2, r1)


def add_draw(layer: Any, x: Tensor, output: Tensor, drawn: Draw) -> Tensor:
    """output + R(x, r), where `output` is what the attention module made of x (B, N, C)."""
    term = drawn.factors
    if term is None or _is_learning(layer):  # factors that were made ahead carry no gradient
        projections = layer.sampler.projections(layer)
        weights = projections.weights(layer.sampler.settings.bias)
        if drawn.kind == "token":  # r in place of R, as the authors' released code has it
            return output + F.linear(drawn.values, projections.out)[:, None]
        if drawn.kind == "mean":  # R's expectation, which the audit attacks
            mean = mean_term(x, weights, projections.out, drawn.values)
            return output.add(mean, alpha=layer.term_scale)
        term = factors(weights, projections.out, drawn.values)
    # Without autograd or autocast nothing else needs the output as it was, which spares a copy.
    in_place = not torch.is_grad_enabled() and not autocasts(x) and is_concrete(x)
    return add_term(output, x, term, layer.term_scale, in_place)


def search(
    r1: Tensor, r2: Tensor, layers: Sequence[Weights], settings: Sequence[TokenSettings]
) -> Tensor:
    """r₂ after its steps down S7. It is a constant to autograd.

    The layers may differ in `std` and `step_size`, and must agree in the other settings.
    """
    std = _by_layer([each.std for each in settings], r1)
    step_size = _by_layer([each.step_size for each in settings], r1)
    first = settings[0]
    constants = [Weights(*[part.detach() for part in weights]) for weights in layers]
    # Autocast is turned off only where it is on: torch.export cannot load such a region.
    with torch.autocast(r1.device.type, enabled=False) if autocasts(r1) else nullcontext():
        objective = Opposition.to(r1, constants, heads=len(layers[0].q))
        return objective.descend(
            r2, std, first.steps, step_size, first.optimizer, first.renormalize
        )


def pair_width(width: int) -> int:
    """How many normal values a token takes at inference: r₁, the start of r₂, and the coin."""
    return 2 * width + 1


def autocasts(like: Tensor) -> bool:
    return not like.is_meta and torch.is_autocast_enabled(like.device.type)


def _by_layer(values: list[float], like: Tensor) -> float | Tensor:
    if all(value == values[0] for value in values):
        return values[0]
    return torch.stack([like.new_full((1, 1), value) for value in values])  # no copy from the host


def _is_learning(layer: torch.nn.Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters())
