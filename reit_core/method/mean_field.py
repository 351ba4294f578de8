"""The expectation of what a layer adds, which turns a random model into a fixed one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_core.method.noise import new_stream, normal
from reit_core.method.pairs import partners
from reit_core.method.tokens import Weights

SAMPLES = 4096


def expected_pair(weights: Weights, settings: Any) -> Tensor:
    """The mean of k vᵀ at inference, (H, D, D): exact for r₁, and sampled for r₂."""
    r2 = _searched(weights, settings)
    k = r2 @ weights.k.mT + weights.k_bias
    v = r2 @ weights.v.mT + weights.v_bias
    return (expected_single(weights, settings) + k.mT @ v / SAMPLES) / 2


def expected_single(weights: Weights, settings: Any) -> Tensor:
    """The mean of k vᵀ for one Gaussian token."""
    return settings.std**2 * weights.k @ weights.v.mT + weights.k_bias.mT @ weights.v_bias


def expected_token(weights: Weights, settings: Any) -> Tensor:
    """The mean of the chosen token, (1, C). That of r₁ is zero."""
    return _searched(weights, settings).mean(0, keepdim=True) / 2


def mean_term(x: Tensor, weights: Weights, out: Tensor, moment: Tensor) -> Tensor:
    """R after the output projection, with `moment` in place of k vᵀ: one affine map of x."""
    matrix = out @ (moment.mT @ weights.q).flatten(0, 1)
    bias = out @ (weights.q_bias @ moment).flatten()
    return F.linear(x, matrix, bias)


@torch.no_grad()
def _searched(weights: Weights, settings: Any) -> Tensor:
    # A stream of its own, so that the mean field is one fixed model.
    noise = normal(new_stream(0), [2, 1, SAMPLES, weights.q.shape[-1]], weights.q)
    r1, r2 = settings.std * noise
    return partners(r1, r2, [weights], [settings])[0].to(weights.q.dtype)
