"""The mean field: the fixed model in which every layer adds the expectation of its random term.

The adaptive attacks use it, since its gradient has no noise. R is linear in k vᵀ, so the
expectation of that one matrix for each head is all that it takes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_core.method.draws import Draw, new_stream, normal, search_arguments, without_autocast
from reit_core.method.layer import Weights, search
from reit_core.method.settings import TokenSettings

SAMPLES = 4096  # searches, because the expectation over r₂ has no closed form


@torch.no_grad()
def expected_draw(w: Weights, settings: TokenSettings, single: bool) -> Draw:
    """The mean of what a layer adds at inference, or with `single` of what it adds in training."""
    gaussian = settings.std**2 * w.k @ w.v.mT + w.k_bias.mT @ w.v_bias  # of k vᵀ, (H, D, D)
    if single:
        return Draw("mean", gaussian)
    r2 = _searched(w, settings)
    if settings.inference == "token":  # the mean of r₁ is zero
        return Draw("token", r2.mean(0, keepdim=True) / 2)
    k, v = r2 @ w.k.mT + w.k_bias, r2 @ w.v.mT + w.v_bias
    return Draw("mean", (gaussian + k.mT @ v / SAMPLES) / 2)


def mean_term(x: Tensor, w: Weights, wo: Tensor, moment: Tensor) -> Tensor:
    """R after the output projection `wo`, with `moment` (H, D, D) in place of k vᵀ."""
    matrix = wo @ (moment.mT @ w.q).flatten(0, 1)
    bias = wo @ (w.q_bias @ moment).flatten()
    return F.linear(x, matrix, bias)


def _searched(w: Weights, settings: TokenSettings) -> Tensor:
    # A stream of its own, so that the mean field is the same model on every call.
    r1, r2 = settings.std * normal(new_stream(0), [2, 1, SAMPLES, w.q.shape[-1]], w.q)
    with without_autocast(r1):
        return search(r1, r2, **search_arguments([w], [settings], r1))[0].to(w.q.dtype)
