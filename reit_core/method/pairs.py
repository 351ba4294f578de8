"""From Gaussian noise to inference's token: r₁ or the searched r₂, by a fair coin."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from reit_core.method.tokens import Opposition, Weights

if TYPE_CHECKING:
    from reit_core.method.sampler import TokenSettings


def pair_width(width: int) -> int:
    """The noise that one token takes: r₁, the start of r₂, and a coin."""
    return 2 * width + 1


def choose_tokens(
    noise: Tensor, layers: Sequence[Weights], settings: Sequence["TokenSettings"], *, fixed: bool
) -> Tensor:
    """Tokens (L, B, C) from standard noise (L, B, 2C + 1), for L layers of one shape.

    With `fixed`, every row is searched, so that no shape depends on a coin and none is read. A CPU
    loses nothing by reading them, and can leave out the rows that will keep r₁.
    """
    std = _by_layer([each.std for each in settings], noise)

    def chosen(rows: Tensor) -> Tensor:
        r1, r2 = (std * rows[..., :-1]).chunk(2, dim=-1)
        return torch.where(rows[..., -1:] > 0, partners(r1, r2, layers, settings), r1)

    if fixed:
        return chosen(noise)
    # Every layer searches as many rows as the one that needs most, the highest coins first.
    coins, width = noise[..., -1], noise.shape[-1] // 2
    order = coins.topk(max((coins > 0).sum(1).tolist())).indices
    starts = coins.shape[1] * torch.arange(len(coins), device=noise.device)
    places = (order + starts[:, None]).flatten()
    searched = chosen(noise.flatten(0, 1).index_select(0, places).unflatten(0, order.shape))
    r1 = (std * noise[..., :width]).flatten(0, 1)
    return r1.index_copy_(0, places, searched.flatten(0, 1)).view(*coins.shape, width)


def partners(
    r1: Tensor, r2: Tensor, layers: Sequence[Weights], settings: Sequence["TokenSettings"]
) -> Tensor:
    """r2 (L, B, C) after the search, a constant. Only `std` and `step_size` may differ."""
    std = _by_layer([each.std for each in settings], r1)
    step_size = _by_layer([each.step_size for each in settings], r1)
    first = settings[0]
    constants = [Weights(*[part.detach() for part in weights]) for weights in layers]
    # Only where it is on: torch.export could not load a program that has such a region.
    with torch.autocast(r1.device.type, enabled=False) if autocasts(r1) else nullcontext():
        objective = Opposition.to(r1, constants, heads=len(layers[0].q))
        return objective.descend(
            r2, std, first.steps, step_size, first.optimizer, first.renormalize
        )


def autocasts(like: Tensor) -> bool:
    return not like.is_meta and torch.is_autocast_enabled(like.device.type)


def _by_layer(values: list[float], like: Tensor) -> float | Tensor:
    if all(value == values[0] for value in values):
        return values[0]
    return torch.stack([like.new_full((1, 1), value) for value in values])  # no copy from the host
