"""Read images and labels from the many forms that data sets give them in, and check them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

IMAGE_KEYS = ("pixel_values", "images", "image", "img", "x")
LABEL_KEYS = ("labels", "label", "targets", "target", "y")


def images_and_labels(batch: Any) -> tuple[Tensor, Tensor]:
    """A collated batch, which is a dict or a sequence, as images and class numbers."""
    if isinstance(batch, Mapping):
        x, y = (_first_of(keys, batch) for keys in (IMAGE_KEYS, LABEL_KEYS))
    elif isinstance(batch, tuple | list) and len(batch) >= 2:
        x, y = batch[:2]
    else:
        raise ValueError("Each item of the data must hold an image and its label.")
    if isinstance(y, list) and y and isinstance(y[0], Tensor) and y[0].ndim == 1:
        y = torch.stack(y, 1)  # collating turns labels that are lists inside out
    x = as_images(x)
    return x, class_numbers(y, len(x))


def _first_of(keys: tuple[str, ...], batch: Mapping[str, Any]) -> Any:
    for key in keys:
        if key in batch:
            return batch[key]
    raise ValueError(f"The data has the keys {list(batch)}, and needs one of {list(keys)}.")


def as_images(images: Any) -> Tensor:
    """A tensor, an array, or a list of either, as one tensor."""
    if isinstance(images, Tensor):
        return images
    if len(images) > 0 and isinstance(images[0], Tensor):
        return torch.stack(list(images))
    return torch.as_tensor(np.ascontiguousarray(images))


def check_pixels(x: Tensor, subject: str) -> None:
    if x.ndim != 4 or not x.is_floating_point():
        raise ValueError(
            f"{subject} must be a float tensor in [0, 1] of shape (N, C, H, W), not {x.dtype} "
            f"of shape {tuple(x.shape)}. Divide bytes by 255."
        )
    if not 0 <= x.min() <= x.max() <= 1:
        raise ValueError(
            f"{subject} must lie in [0, 1], but run from {x.min():g} to {x.max():g}. "
            "Normalise inside the model."
        )


def class_numbers(labels: Any, count: int) -> Tensor:
    """The labels of `count` images as int64 of shape (count,).

    They may be a row, a column or one-hot rows, of any type that holds whole numbers. Anything
    but integers of shape (count,) has its values checked, so read labels before they go to a GPU.
    """
    values = _as_tensor(labels)
    if values.numel() == count and sum(size > 1 for size in values.shape) <= 1:
        values = values.reshape(count)
    elif values.ndim >= 2 and len(values) == count and values.squeeze().ndim <= 2:
        return _hot_columns(values.reshape(count, -1))
    else:
        raise ValueError(f"{count} images need as many labels, not shape {tuple(values.shape)}.")
    if values.is_floating_point() and not (values.isfinite() & (values == values.round())).all():
        raise ValueError("Labels must be whole class numbers, and these include fractions or NaN.")
    return values.long()


def _as_tensor(labels: Any) -> Tensor:
    if isinstance(labels, Tensor):
        return labels.detach()
    array = np.array(labels)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"Labels must be class numbers, not values such as {array.ravel().tolist()[:1]}. "
            "Number the classes from 0, in the order of the model's logits."
        )
    return torch.as_tensor(array)


def _hot_columns(rows: Tensor) -> Tensor:
    if not (((rows == 0) | (rows == 1)).all() and (rows.sum(1) == 1).all()):
        raise ValueError(
            f"Labels of shape {tuple(rows.shape)} must be one-hot, with a single 1 in each row. "
            "For soft labels, give labels.argmax(1)."
        )
    return rows.long().argmax(1)
