"""Whether a model's scores lead an attacker to its decision boundary.

An ordinary classifier is nearly linear near an image: along the ray on which its lead falls
fastest, the lead sinks steadily and reaches 0 at the boundary. A defence that reshapes the logits
breaks this pattern, and the worst cases then add `boundary_probes`.
"""

from functools import partial

import torch
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.boundary_probes import BISECTIONS, Boundary, downhill, fewest_probes
from reit_audit.target import Target
from reit_support.seeds import seeded

EXAMINED_IMAGES, PROBES, STATIONS = 16, 244, 16
FEWEST_QUERIES = 300  # what the examination spends on an image; a smaller attack goes without it
WIDTH = 4 / 255
NEARBY = 4  # times ε
SHORT_STEP = 1 / 256  # of the way to the boundary
# The lead of the `cpu` models bends by 0.01 to 0.03 on a typical image, and by more than 0.25 on
# one image in eight. The limits are close to that, as a false alarm only costs another attack.
TYPICAL_BEND, LARGE_BEND = 0.05, 0.25
# No network is straight on the way to a boundary that is farther than this in each pixel, as
# MNIST's are. There, the lead of three published models rose on up to a sixth of the steps, and
# that of their mirrored forms on about half.
FAR, ORDINARY_RISES = 0.2, 0.25


@torch.no_grad()
def has_reshaped_scores(target: Target, x: Tensor, ball: Ball) -> bool:
    """Follow the scores from each of the first images to the boundary, on one draw of the model."""
    x = x[:EXAMINED_IMAGES]
    ask = partial(_on_one_draw, target, 0)
    boundary = Boundary(ask, x, *ask(x[None])[0].topk(2).indices.T)
    with seeded("scores"):
        ray = downhill([boundary.sweep(x, WIDTH, max(PROBES, fewest_probes(x)))], x, Ball(0))
    before, past = boundary.crossing(ray, BISECTIONS)
    bend = _bend(boundary, ray, before)
    if bend.median() > TYPICAL_BEND or 3 * (bend > LARGE_BEND).sum() > len(x):
        return True
    # On an ordinary model, going against the scores never reaches a nearby boundary first.
    opposite = boundary.crossing(-ray, BISECTIONS)[1]
    if (opposite < (past / 2).clamp(max=min(NEARBY * ball.per_pixel(x), FAR))).any():
        return True
    if not target.random:
        return False

    # Noise that moves the scores and leaves the boundary where it is, such as a random scale.
    points = torch.stack([x, boundary.along(ray, before), boundary.along(ray, past)])
    crossed, lead = boundary.outcome(points)
    other_draw = boundary._replace(ask=partial(_on_one_draw, target, 1))
    crossed_again, lead_again = other_draw.outcome(points)
    moved = (lead_again[0] / lead[0] - 1).abs().median() > 0.01
    return bool(moved and crossed[2].any()) and crossed.equal(crossed_again)


def _bend(boundary: Boundary, ray: Tensor, distance: Tensor) -> Tensor:
    """How far each image's lead is from sinking to 0 in a straight line, from 0 to about 1.

    It is the largest gap to that line, or the share of short steps on which the lead rises.
    If the boundary is far, only an unusual share of steps on which it does not fall counts.
    """
    shares = torch.linspace(0, 1, STATIONS).to(ray)[:, None]
    lead, earlier = (
        boundary.outcome(torch.stack([boundary.along(ray, d) for d in distance * stations]))[1]
        for stations in (shares, shares - SHORT_STEP)
    )
    gap = (lead / lead.abs().amax(0) - (1 - shares)).abs().amax(0).nan_to_num(1)
    near = gap.maximum((lead > earlier).to(gap).mean(0))
    far = (lead >= earlier).to(gap).mean(0) - ORDINARY_RISES
    return torch.where(distance > FAR, far, near)


def _on_one_draw(target: Target, draw: int, points: Tensor) -> Tensor:
    """The logits of (P, N, C, H, W). The points of one image all get the same noise."""
    if not target.random:
        return target.logits(points.flatten(0, 1)).unflatten(0, points.shape[:2])
    answers = []
    for images in points:
        with seeded("scores", draw, model=target.model):
            answers.append(target.logits(images))
    return torch.stack(answers)
