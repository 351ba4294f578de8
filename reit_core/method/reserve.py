"""Tokens for small batches on a CPU, prepared a block at a time.

A search is a hundred small operations, which for one image would cost a fifth of the pass. Tokens
hold no image, so one search can serve many passes. Each token is used once. What is left is thrown
away when a weight changes, which version counters would not show of an edit through `.data`.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reit_core.method.pairs import choose_tokens, pair_width
from reit_core.method.projections import Projections
from reit_core.method.sampler import Draw, Sampler
from reit_core.method.tokens import Factors, factors

SIZE = 128
SMALL_BATCH = 8


class Reserve(NamedTuple):
    made_for: tuple[Any, ...]
    tokens: Tensor
    factors: Factors


def suits(x: Tensor, projections: Projections) -> bool:
    full_precision = projections.out.dtype in (torch.float32, torch.float64)
    return x.is_cpu and x.shape[0] <= SMALL_BATCH and full_precision


def take(sampler: Sampler, projections: Projections, rows: int) -> Draw:
    wanted = (sampler.settings, *_fingerprint(projections))
    reserve, used = sampler.reserve or (None, 0)
    if reserve is None or reserve.made_for != wanted or used + rows > SIZE:
        reserve, used = _fill(sampler, projections, wanted), 0
    sampler.reserve = reserve, used + rows
    mine = slice(used, used + rows)
    term = Factors(*[factor[mine] for factor in reserve.factors])
    return Draw(sampler.settings.inference, reserve.tokens[mine], term)


@torch.inference_mode(False)  # a later pass may need gradients
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _fill(sampler: Sampler, projections: Projections, wanted: tuple[Any, ...]) -> Reserve:
    weights = projections.weights(sampler.settings.bias)
    noise = sampler.normal(SIZE, pair_width(weights.q.shape[-1]), weights.q)
    tokens = choose_tokens(noise[None], [weights], [sampler.settings], fixed=False)[0]
    return Reserve(wanted, tokens, factors(weights, projections.out, tokens))


def _fingerprint(projections: Projections) -> list[bytes]:
    """The biases, and each matrix's answer to a fixed vector."""
    parts = [bias.detach() for bias in projections.biases if bias is not None]
    for matrix in (*projections.matrices, projections.out):
        parts.append(torch.mv(matrix.detach(), _probe(matrix.shape[1], matrix.dtype)))
    return [part.numpy().tobytes() for part in parts]


@cache
def _probe(width: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(width, dtype=dtype, generator=torch.Generator().manual_seed(0), device="cpu")
