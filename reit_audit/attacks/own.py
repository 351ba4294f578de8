"""Running a user's attack: a function, or an object of torchattacks."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torchattacks.attack
from torch import Tensor, nn

from reit_audit.attacks.ball import Ball
from reit_audit.target import Target
from reit_support.devices import device_of


def is_a_function(search: Any) -> bool:
    return callable(search) and not isinstance(search, torchattacks.attack.Attack)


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
    if not is_a_function(search):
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
        with aimed_at(target, attack, built_on=[target.model]):
            return attack(x, y)
    if attack.model is target.model:
        raise ValueError(
            f"{label} was told that the model takes normalised images, but it is evaluated on "
            "pixels in [0, 1]. Evaluate nn.Sequential(Normalize(mean, std), model), and keep the "
            "attack as it is."
        )
    return attack.inverse_normalize(attack(attack.normalize(x), y)).to(x).clamp(0, 1)


@contextmanager
def aimed_at(target: nn.Module, attack: Any, built_on: Collection[nn.Module]) -> Iterator[None]:
    """Point an object of torchattacks at `target`, if it was `built_on` one of these models.

    One that was built on another model is a transfer attack, and keeps that model.
    """
    if not isinstance(attack, torchattacks.attack.Attack) or attack.model not in built_on:
        yield
        return
    model, device = attack.model, attack.device
    attack.set_model(target)
    attack.set_device(device_of(target, device))
    try:
        yield
    finally:
        attack.set_model(model)
        attack.set_device(device)
