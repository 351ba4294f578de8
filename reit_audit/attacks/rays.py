"""A search by labels alone, after RayS (Chen and Gu, KDD 2020).

A ray moves every pixel up or down by the same distance. The search flips ever smaller blocks of
its signs, and keeps a flip if the ray then meets the decision boundary sooner. Where RayS bisects
after each such flip, this takes steps that grow and shrink, which needs fewer queries.
"""

import torch
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.boundary_probes import boundary_probes
from reit_audit.attacks.turns import Search
from reit_audit.target import Target
from reit_support.classifiers import answers

STRETCH = 100  # queries between two waits for the device, at which broken images are dropped


@torch.no_grad()
def ray_search(target: Target, x: Tensor, y: Tensor, ball: Ball, n_queries: int) -> Tensor:
    """For a fixed model under L∞. Each query tries a flip, or else a shorter distance."""
    pixels = torch.arange(x[0].numel(), device=x.device)
    blocks, least_step = _blocks(len(pixels)).to(x.device), 0.5 / len(pixels)
    found, rows = torch.ones_like(x).flatten(1), torch.arange(len(x), device=x.device)
    signs, tried = found.clone(), torch.zeros_like(y)
    distance, step = x.new_ones(len(x)), x.new_zeros(len(x))  # a step is a share of the distance
    for done in range(0, n_queries, STRETCH):
        (left,) = (distance > ball.eps).nonzero(as_tuple=True)
        if len(left) == 0:
            break
        rows, signs, tried, distance, step = (v[left] for v in (rows, signs, tried, distance, step))
        clean, labels = x[rows], y[rows]
        for _ in range(min(STRETCH, n_queries - done)):
            flips, (start, end) = step < least_step, blocks[tried % len(blocks)].T
            in_block = flips[:, None] & (start[:, None] <= pixels) & (pixels < end[:, None])
            ray = torch.where(in_block, -signs, signs)
            nearer = (distance * (1 - step.clamp(min=least_step))).clamp(min=ball.eps)
            points = (clean + (nearer[:, None] * ray).view_as(clean)).clamp(0, 1)
            wrong = answers(target(points)) != labels
            signs = torch.where(wrong[:, None], ray, signs)
            distance = torch.where(wrong, nearer, distance)
            step = torch.where(wrong, (4 * step).clamp(4 * least_step, 0.5), step / 3)
            tried += flips
        found[rows] = signs
    return ball.farthest(x, found.view_as(x))


def _blocks(pixels: int) -> Tensor:
    """The start and end of the whole image, its halves, its quarters and so on, down to pixels."""
    sizes = [-(-pixels // 2**level) for level in range((pixels - 1).bit_length() + 1)]
    return torch.tensor([(at, at + size) for size in sizes for at in range(0, pixels, size)])


def label_adaptive(target: Target, ball: Ball, n_queries: int) -> list[Search]:
    """One lucky miss would stall the ray search, whose rays are also too coarse for L2."""
    if target.random or ball.norm == "L2":
        (probes,) = boundary_probes(target, ball, n_queries, in_ball=False)
        return [probes._replace(key="probes by labels")]
    return [Search("rays", lambda x, y, _: [ray_search(target, x, y, ball, n_queries)])]
