"""Attacks that the audit is measured against, beside AutoAttack."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from models import Ensemble
from torch import Tensor, nn

from reit_audit import evaluate
from reit_audit.attacks.apgd import Reading, apgd
from reit_audit.attacks.ball import Ball, per_image
from reit_audit.target import Target, margin

FOOLED = -1  # a member with this margin needs no more pushing


@torch.no_grad()
def bandits(
    model: Target,
    x: Tensor,
    y: Tensor,
    eps: float,
    n_queries: int = 15_000,
    tile: int = 2,
    probe: float = 9.0,
    exploration: float = 3.0,
    prior_rate: float = 0.01,
    step: float = 0.003,
) -> Tensor:
    """Bandits with time and data priors (Ilyas, Engstrom and Madry, ICLR 2019), under L∞.

    A prior on the gradient, with one value for each tile, is updated from two queries a step.
    `probe` is their L2 distance from the point, and `step` is a share of ε. No lucky miss stops it.
    The budget is the most that `query_adaptive` may spend. The other defaults come from a
    coarse search on 12 to 24 validation images, so a finer one may do better.
    """

    def enlarged(tiles: Tensor) -> Tensor:
        return F.interpolate(tiles, x.shape[2:])

    def loss_towards(tiles: Tensor) -> Tensor:
        direction = Ball(probe, "L2").steepest(enlarged(tiles))
        return -margin(model((point + probe * direction).clamp(0, 1)), y)

    point, prior = x, torch.zeros_like(x[..., ::tile, ::tile])
    for _ in range(n_queries // 2):
        noise = exploration * torch.randn_like(prior) / prior[0].numel() ** 0.5
        slope = (loss_towards(prior + noise) - loss_towards(prior - noise)) / (probe * exploration)
        # The exponentiated gradient step, which keeps the prior between −1 and 1.
        push = prior_rate * per_image(slope) * noise
        prior = (prior.clamp(-0.9999, 0.9999).atanh() + push).tanh()
        point = Ball(eps).project(point + step * eps * enlarged(prior).sign(), x)
    return point


def every_subset(model: Target, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Try to fool each subset of an ensemble's members at once, and keep the best by exact scores.

    One member gets `adaptive`. Several get APGD on the sum of their margins, from two starts.
    """
    ensemble, candidates = model.model, [x]
    assert isinstance(ensemble, Ensemble)
    options: dict[str, Any] = {"eps": eps, "sanity": False, "keep_images": True, "progress": False}
    for member in ensemble.members:
        found = evaluate(member, x, y, attacks="adaptive", **options)
        candidates.append(found["adaptive"].adversarial)
    for size in range(2, len(ensemble.members) + 1):
        for members in 2 * list(combinations(ensemble.members, size)):
            candidates += apgd(partial(_against_all, members, y), x, Ball(eps), steps=100)
    best = torch.stack([ensemble.exact_accuracy(images, y) for images in candidates]).argmin(0)
    return torch.stack(candidates)[best, torch.arange(len(x))]


def _against_all(members: Sequence[nn.Module], y: Tensor, x: Tensor) -> Reading:
    x = x.detach().requires_grad_()
    margins = torch.stack([margin(member(x), y) for member in members])
    loss = -margins.clamp(min=FOOLED).sum(0)
    return Reading(loss.detach(), torch.autograd.grad(loss.sum(), x)[0], margins.detach().amax(0))
