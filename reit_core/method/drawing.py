"""The draw for one call of one layer."""

from typing import Any

import torch
from torch import Tensor

from reit_core.method import reserve
from reit_core.method.pairs import choose_tokens, pair_width
from reit_core.method.projections import Projections
from reit_core.method.replay import is_concrete
from reit_core.method.sampler import Draw


def draw(layer: Any, x: Tensor) -> Draw:
    """One token for each row of x: an image, or in Swin a window."""
    sampler, rows = layer.sampler, x.shape[0]
    mode = sampler.mode_of(layer)
    if mode in ("off", "mean"):
        return layer.mean if mode == "mean" else Draw("off")
    if mode == "paired" and sampler.ahead is not None:
        (call, drawn), sampler.ahead = sampler.ahead, None
        if call == _call(layer, rows):
            return drawn
    projections = sampler.projections(layer)
    if mode == "single":
        tokens = sampler.settings.std * sampler.normal(rows, x.shape[-1], x)
        return Draw("entangled", tokens.to(projections.out.dtype))
    may_read = x.is_cpu and is_concrete(x) and sampler.given is None
    if may_read and reserve.suits(x, projections):
        return reserve.take(sampler, projections, rows)
    return _search_together(_alike(layer, projections, rows), rows, fixed=not may_read)


def _search_together(group: list[tuple[Any, Projections]], rows: int, fixed: bool) -> Draw:
    """One search for several layers. The first gets its draw now, and the others find theirs."""
    settings = [layer.sampler.settings for layer, _ in group]
    weights = [projections.weights(layer.sampler.settings.bias) for layer, projections in group]
    like = weights[0].q
    noise = [layer.sampler.normal(rows, pair_width(like.shape[-1]), like) for layer, _ in group]
    tokens = choose_tokens(torch.stack(noise), weights, settings, fixed=fixed).to(like.dtype)
    draws = [Draw(settings[index].inference, tokens[index]) for index in range(len(group))]
    for (layer, _), drawn in zip(group[1:], draws[1:], strict=True):
        layer.sampler.ahead = _call(layer, rows), drawn
    return draws[0]


def _alike(first: Any, projections: Projections, rows: int) -> list[tuple[Any, Projections]]:
    """`first`, and the layers after it for as long as they have its shape and kind of search."""
    group = [(first, projections)]
    if torch.compiler.is_exporting():  # an exported pass leaves nothing on the modules
        return group
    peers = first.sampler.peers
    place = [peer is first for peer in peers].index(True)
    for layer in peers[place + 1 :]:
        if layer.sampler.mode_of(layer) != "paired":
            continue
        given = layer.sampler.given
        if given is not None and (not given or given[0].shape[0] != rows):
            break
        theirs = layer.sampler.projections(layer)
        if _kind(layer, theirs) != _kind(first, projections):
            break
        group.append((layer, theirs))
    return group


def _kind(layer: Any, projections: Projections) -> tuple[Any, ...]:
    settings, matrix = layer.sampler.settings, projections.matrices[0]
    search = (settings.steps, settings.optimizer, settings.renormalize)
    return (*search, projections.heads, matrix.shape, matrix.dtype, matrix.device)


def _call(layer: Any, rows: int) -> tuple[Any, ...]:
    """What a draw was made for. A pass that ends early leaves draws that the next must not use."""
    return rows, layer.sampler.settings
