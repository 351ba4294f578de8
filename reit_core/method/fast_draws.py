"""Three ways to call `draw_token` on more tokens at once, or on fewer.

A search is about a hundred small operations, and needs the weights but no image. So it can run
before its layer does, and for many layers or many passes together. Beside each way stands the time
of a pass's draws with it and without it, from benchmarks/draws.py on one Zen 4 core.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reit_core.method.layer import draw_token, pair_width
from reit_core.method.projections import Projections
from reit_core.method.replay import is_concrete
from reit_core.method.sampler import Draw, Sampler, TokenSettings, is_exporting
from reit_core.method.tokens import Factors, Weights, factors

SMALL_BATCH = 8  # on a CPU, up to this many rows take their tokens from a reserve
RESERVE_SIZE = 128

Group = list[tuple[Any, Projections]]


def draw(layer: Any, x: Tensor) -> Draw:
    """What `layer` adds in this call: one token for each image of x, or in Swin for each window."""
    sampler, rows = layer.sampler, x.shape[0]
    mode = sampler.mode_of(layer)
    if mode in ("off", "mean"):
        return layer.mean if mode == "mean" else Draw("off")
    if mode == "paired" and sampler.ahead is not None:
        # A pass that ended early leaves draws behind, which may be for another batch.
        (made_for, drawn), sampler.ahead = sampler.ahead, None
        if made_for == (rows, sampler.settings):
            return drawn
    projections = sampler.projections(layer)
    if mode == "single":
        noise = sampler.normal(rows, x.shape[-1], x)
        tokens = draw_token(noise, [], [sampler.settings], training=True)
        return Draw("entangled", tokens.to(projections.out.dtype))
    # A GPU would have to wait for the coins, and a compiler needs shapes that do not follow them.
    may_read = x.is_cpu and is_concrete(x) and sampler.given is None
    if may_read and suits_reserve(x, projections):
        return from_reserve(sampler, projections, rows)
    return _for_all_layers(_alike(layer, projections, rows), rows, may_read)


def _for_all_layers(group: Group, rows: int, may_read: bool) -> Draw:
    """One search for several layers. The first gets its draw now, and the others keep theirs.

    DeiT-T at batch 64: 13 ms, and 34 without.
    """
    samplers = [layer.sampler for layer, _ in group]
    settings = [sampler.settings for sampler in samplers]
    weights = [projections.weights(layer.sampler.settings.bias) for layer, projections in group]
    like = weights[0].q
    noise = torch.stack([each.normal(rows, pair_width(like.shape[-1]), like) for each in samplers])
    if may_read:
        tokens = skipping_unused_searches(noise, weights, settings).to(like.dtype)
    else:
        tokens = draw_token(noise, weights, settings, training=False).to(like.dtype)
    for index, sampler in enumerate(samplers[1:], 1):
        sampler.ahead = (rows, sampler.settings), Draw(sampler.settings.inference, tokens[index])
    return Draw(settings[0].inference, tokens[0])


def _alike(first: Any, projections: Projections, rows: int) -> Group:
    """`first`, and the layers after it for as long as they have its shape and kind of search."""
    group = [(first, projections)]
    if is_exporting():  # an exported pass may leave nothing on the modules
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


def skipping_unused_searches(
    noise: Tensor, layers: Sequence[Weights], settings: Sequence[TokenSettings]
) -> Tensor:
    """`draw_token` at inference, without the search where the coin will keep r₁.

    Swin-T at batch 64: 75 ms, and 133 without.
    """
    coins, width = noise[..., -1], noise.shape[-1] // 2
    r1 = draw_token(noise[..., :width], layers, settings, training=True)
    # Every layer searches as many rows as the one that needs most, the highest coins first.
    order = coins.topk(max((coins > 0).sum(1).tolist())).indices
    places = (order + coins.shape[1] * torch.arange(len(coins))[:, None]).flatten()
    rows = noise.flatten(0, 1).index_select(0, places).unflatten(0, order.shape)
    searched = draw_token(rows, layers, settings, training=False)
    return r1.flatten(0, 1).index_copy_(0, places, searched.flatten(0, 1)).view(r1.shape)


class Reserve(NamedTuple):
    """One layer's tokens and their factors, made ahead for many small batches."""

    made_for: tuple[Any, ...]
    tokens: Tensor
    factors: Factors


def suits_reserve(x: Tensor, projections: Projections) -> bool:
    full_precision = projections.out.dtype in (torch.float32, torch.float64)
    return x.is_cpu and x.shape[0] <= SMALL_BATCH and full_precision


def from_reserve(sampler: Sampler, projections: Projections, rows: int) -> Draw:
    """The next unused tokens. The reserve is made again when it runs out or a weight changes.

    DeiT-T at batch 1: 1.3 ms, and 3.5 without.
    """
    wanted = (sampler.settings, *_checksums(projections))
    reserve, used = sampler.reserve or (None, 0)
    if reserve is None or reserve.made_for != wanted or used + rows > RESERVE_SIZE:
        reserve, used = _new_reserve(sampler, projections, wanted), 0
    sampler.reserve = reserve, used + rows
    mine = slice(used, used + rows)
    if sampler.settings.inference == "token":
        return Draw("token", reserve.tokens[mine])
    A, a, B = reserve.factors
    return Draw("entangled", reserve.tokens[mine], Factors(A[mine], a[mine], B[mine]))


@torch.inference_mode(False)  # a later pass may need gradients
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _new_reserve(sampler: Sampler, projections: Projections, wanted: tuple[Any, ...]) -> Reserve:
    weights = projections.weights(sampler.settings.bias)
    noise = sampler.normal(RESERVE_SIZE, pair_width(weights.q.shape[-1]), weights.q)
    tokens = skipping_unused_searches(noise[None], [weights], [sampler.settings])[0]
    return Reserve(wanted, tokens, factors(weights, projections.out, tokens))


def _checksums(projections: Projections) -> list[bytes]:
    """The biases, and each matrix times a fixed vector. Version counters miss edits of `.data`."""
    parts = [bias.detach() for bias in projections.biases if bias is not None]
    for matrix in (*projections.matrices, projections.out):
        parts.append(torch.mv(matrix.detach(), _fixed_vector(matrix.shape[1], matrix.dtype)))
    return [part.numpy().tobytes() for part in parts]


@cache
def _fixed_vector(width: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(width, dtype=dtype, generator=torch.Generator().manual_seed(0), device="cpu")
