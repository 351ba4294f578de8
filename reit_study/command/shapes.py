"""The shape in which a user's images reach a model. They are never stretched by a guess."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from reit_audit.target import Target
from reit_study.data.images import Size, stored_shape
from reit_study.data.parts import some
from reit_study.data.sources import Found
from reit_support.modes import frozen
from reit_support.seeds import seeded
from reit_support.settings import ImageSize, read_value

Shape = tuple[int, int, int]  # channels, height and width
SHAPE_ERRORS = (RuntimeError, AssertionError, ValueError, IndexError)  # of a model's own code
BATCH = 32


def stored_shapes(found: Found) -> set[Shape]:
    images = (found.test or found.train)[0]
    if isinstance(images, Tensor):
        _, channels, height, width = images.shape
        return {(channels, height, width)}
    return set(map(stored_shape, images))


def size_for(typed: str | None, shapes: set[Shape]) -> Size:
    """Images are resized only if asked, and stretched only if both sides are given."""
    stored = {(height, width) for _, height, width in shapes}
    sizes = some(f"{height}x{width}" for height, width in sorted(stored))
    if typed is None:
        if len(stored) > 1:
            raise ValueError(
                f"The images differ in size ({sizes}). Give --image-size, the size that the model "
                "takes."
            )
        return next(iter(stored))
    sides = [read_value("--image-size", side, ImageSize) for side in typed.lower().split("x", 1)]
    if len(sides) == 1 and any(height != width for height, width in stored):
        raise ValueError(
            f"Not all the images are square ({sizes}), so a size of {typed} would stretch them. "
            f"If the model was trained on stretched images, give --image-size {typed}x{typed}. If "
            "it takes the files as they are, give no size. If it takes crops, crop the files."
        )
    return sides[0], sides[-1]


def all_take(models: Sequence[nn.Module], shape: Shape) -> bool:
    try:
        for model in models:
            logits_of(model, torch.full((2, *shape), 0.5))
    except SHAPE_ERRORS:
        return False
    return True


@torch.no_grad()
def logits_of(model: nn.Module, x: Tensor) -> Tensor:
    with frozen(model), seeded("fitting", model=model):
        target = Target(model, BATCH, x[:2])
        return target(x.to(target.device, target.dtype)).cpu()
