"""Running a user's attack: a function, or an object of torchattacks."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torchattacks.attack
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.target import Target


def run_search(
    label: str,
    search: Callable[..., Any],
    target: Target,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    given: Mapping[str, Any],
) -> Tensor:
    x, y = x.clone(), y.clone()  # it may work in place
    if isinstance(search, torchattacks.attack.Attack):
        images = _call_object(label, search, target, x, y)
    else:
        norm = {"norm": ball.norm} if "norm" in inspect.signature(search).parameters else {}
        with torch.enable_grad():
            images = search(target, x, y, ball.eps, **norm | dict(given))
    if not isinstance(images, Tensor | np.ndarray) or tuple(images.shape) != x.shape:
        found = tuple(images.shape) if hasattr(images, "shape") else type(images).__name__
        raise ValueError(f"{label} must return images of shape {tuple(x.shape)}: {found}.")
    return torch.as_tensor(images).detach()


def _call_object(label: str, attack: Any, target: Target, x: Tensor, y: Tensor) -> Tensor:
    """An object that knows its model's normalisation takes and returns normalised images."""
    if attack.normalization_used is None:
        with _aimed_at(target, attack):
            return attack(x, y)
    if attack.model is target.model:
        raise ValueError(
            f"{label} was told that the model takes normalised images, but it is evaluated on "
            "pixels in [0, 1]. Evaluate nn.Sequential(Normalize(mean, std), model), and keep the "
            "attack as it is."
        )
    return attack.inverse_normalize(attack(attack.normalize(x), y)).to(x).clamp(0, 1)


@contextmanager
def _aimed_at(target: Target, attack: Any) -> Iterator[None]:
    """Point an attack that was built on the model at `target`, which counts its passes.

    An attack that was built on another model is a transfer attack, and keeps that model.
    """
    model, device = attack.model, attack.device
    if model is not target.model:
        yield
        return
    attack.set_model(target)
    attack.set_device(target.device)
    try:
        yield
    finally:
        attack.set_model(model)
        attack.set_device(device)
