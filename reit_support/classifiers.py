"""Call a classifier, and read its logits from the many forms that models give them in."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

MASKED = -1e9  # in place of the −∞ that rules a class out, which would make NaN in a loss
NO_ANSWER = -1


def classify(model: Callable[[Tensor], Any], images: Tensor) -> Tensor:
    """The model's logits, (N, classes). It gets a copy, since a model may work in place."""
    logits = logits_of(model(images.clone()), lone=len(images) == 1)
    if logits.shape[0] != images.shape[0]:
        raise ValueError(
            f"The model returned {logits.shape[0]} rows of logits for {images.shape[0]} images."
        )
    return logits


def answers(logits: Tensor) -> Tensor:
    """The class with the highest score, or NO_ANSWER where several share it."""
    best, classes = logits.max(-1)
    return classes.masked_fill((logits == best[..., None]).sum(-1) > 1, NO_ANSWER)


def are_probabilities(outputs: Tensor) -> bool:
    """Whether the model that gave these ends in a softmax."""
    return bool((outputs >= 0).all() and ((outputs.sum(-1) - 1).abs() < 1e-4).all())


def without_softmax(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()


def logits_of(output: Any, lone: bool = False) -> Tensor:
    """The logits in a tensor, an array, an object with `.logits`, a tuple or a dict.

    For a `lone` image, they may be a vector.
    """
    if isinstance(output, np.ndarray):
        output = torch.as_tensor(output)
    if isinstance(output, Tensor):
        return _one_row_per_image(output, lone)
    if isinstance(output, Mapping) and "logits" in output:
        return logits_of(output["logits"], lone)
    if getattr(output, "logits", None) is not None:
        return logits_of(output.logits, lone)
    if isinstance(output, Mapping):
        return _only_matrix(dict(output), lone)
    if isinstance(output, tuple | list):
        return _only_matrix(dict(enumerate(output)), lone)
    raise ValueError(
        f"The model returned a {type(output).__name__} with no logits in it. It must return a "
        "tensor of logits, or hold one as .logits, in a tuple or in a dict."
    )


def _one_row_per_image(logits: Tensor, lone: bool) -> Tensor:
    if logits.ndim == 1 and lone:  # `squeeze()` has removed the batch of one image too
        logits = logits[None]
    if logits.ndim > 2 and all(size == 1 for size in logits.shape[2:]):  # a convolutional head
        logits = logits.flatten(1)
    if logits.ndim != 2 or logits.shape[1] < 2 or logits.is_complex():
        raise ValueError(
            "The model must return logits of shape (images, 2 or more classes), not "
            f"{logits.dtype} of shape {tuple(logits.shape)}. Turn a single score s into the two "
            "logits (0, s), and a predicted class into a one-hot row."
        )
    if not logits.is_floating_point():  # counts of votes, or one-hot rows
        logits = logits.float()
    return logits.clamp(min=max(MASKED, torch.finfo(logits.dtype).min))


def _only_matrix(parts: dict[Any, Any], lone: bool) -> Tensor:
    """Features look like logits, and either may come first, so two matrices are not guessed at."""
    matrices = [key for key, part in parts.items() if isinstance(part, Tensor) and part.ndim == 2]
    keys = [key for key in matrices if parts[key].is_floating_point()] or matrices
    if lone and not keys:
        keys = [key for key, part in parts.items() if getattr(part, "ndim", 0) == 1 < len(part)]
    if not keys:
        raise ValueError(
            f"None of the model's {len(parts)} outputs has the shape of logits, (images, classes)."
        )
    if len(keys) > 1:
        shapes = " and ".join(f"[{key!r}] of shape {tuple(parts[key].shape)}" for key in keys)
        raise ValueError(
            f"The model's outputs {shapes} could each be the logits. Wrap the model so that it "
            'returns the logits alone, or return a dict with the key "logits".'
        )
    return _one_row_per_image(parts[keys[0]], lone)
