"""Score images so that each has draws of its own, which every interval assumes."""

import torch
from torch import Tensor

from reit_audit.target import Target
from reit_support.seeds import seeded

CALLS, COPIES = 16, 64
# With independent draws, the ratio below is about 1, and passes this under once in 500 times.
CHANCE = 2.5


@torch.no_grad()
def shares_draws(target: Target, images: Tensor) -> bool:
    """Whether the images of one call may share a draw, as behind torchvision's `RandomCrop`.

    This is an analysis of variance on copies of the first image. A shared draw moves them all
    together, so their mean varies more between calls than their spread within a call explains.
    In doubt the answer is yes, which only costs time.
    """
    copies = min(COPIES, target.batch_size)
    if not target.random or target.has_mean_field or copies == 1:
        return False
    batch = images[:1].to(target.device, target.dtype).repeat(copies, 1, 1, 1)
    with seeded("shared draws", model=target.model), target.through(None):
        outputs = torch.stack([target(batch) for _ in range(CALLS)]).cpu().double()
    between, within = copies * outputs.mean(1).var(0).sum(), outputs.var(1).mean(0).sum()
    return not (outputs != outputs[:, :1]).any() or bool(between >= CHANCE * within)


def score_one_by_one(target: Target, x: Tensor, y: Tensor, draws: int) -> Tensor:
    """For each image, how many of `draws` passes are right, with a call for every pass."""
    pairs = zip(x.split(1), y.split(1), strict=True)
    return torch.cat([target.score(image, label, draws)[0] for image, label in pairs])
