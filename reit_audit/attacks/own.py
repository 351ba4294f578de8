"""A user's attacks: a function, an object of torchattacks, or images that were made elsewhere."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torchattacks.attack
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import ATTACKS, Attack, Values
from reit_audit.images import as_images
from reit_audit.target import Target


def read_attacks(given: Any) -> tuple[list[str], dict[str, Attack]]:
    """The names of the attacks asked for, and the catalog with the user's own among them."""
    single = isinstance(given, str | Mapping | Attack | Tensor | np.ndarray) or callable(given)
    named: list[tuple[str, Any]] = []
    for item in [given] if single else given:
        named += item.items() if isinstance(item, Mapping) else [(_name_of(item), item)]
    if not named:
        raise ValueError("There are no attacks to run. Name at least one, such as 'clean'.")

    catalog, taken = dict(ATTACKS), {"clean"}
    for name, item in named:
        if isinstance(item, str) and name in ATTACKS:
            taken |= {name, *ATTACKS[name].parts, *ATTACKS[name].reserves}
    for name, item in named:
        if isinstance(item, str) and item == name:
            continue
        if name in taken:
            raise ValueError(
                f"Two attacks are called {name!r}. Name yours, as in attacks=[{{'mine': attack}}]."
            )
        taken.add(name)
        catalog[name] = _as_attack(name, item)
    return list(dict.fromkeys(name for name, _ in named)), catalog


def _name_of(item: Any) -> str:
    if isinstance(item, str):
        return item
    if isinstance(item, Attack):
        return item.label
    if isinstance(item, partial):
        return _name_of(item.func)
    if isinstance(item, Tensor | np.ndarray):
        return "images"
    return getattr(item, "__name__", type(item).__name__)


def _as_attack(name: str, item: Any) -> Attack:
    if isinstance(item, Attack) and item.images is not None:
        return replace(item, images=as_images(item.images).detach())
    if isinstance(item, Attack) and (item.search or item.stock):
        return item
    if isinstance(item, Tensor | np.ndarray):
        return Attack(name, images=as_images(item).detach())
    if isinstance(item, torchattacks.attack.Attack):
        # What the catalog knows about the same class holds for this object too.
        known = next((a for a in ATTACKS.values() if a.stock == item.attack), Attack(name))
        kept = {key: getattr(known, key) for key in ("stock", "sees", "bounded", "misleads")}
        return Attack(name, search=item, **kept)
    if callable(item) and not isinstance(item, type):
        return Attack(name, search=item)
    raise ValueError(
        f"Cannot use {item!r} as an attack. Give a name, a function (model, images, labels, eps), "
        "an object of torchattacks, or a tensor of attacked images."
    )


def check_call(attack: Attack, settings: Values) -> None:
    """Refuse a function that cannot be called, before any other attack has run."""
    if isinstance(attack.search, torchattacks.attack.Attack):
        if settings:
            raise ValueError(f"Give the settings of {attack.label} when you build it.")
    elif callable(attack.search):
        try:
            inspect.signature(attack.search).bind("model", "images", "labels", "eps", **settings)
        except TypeError as error:
            raise ValueError(
                f"{attack.label} must take (model, images, labels, eps) and its settings: {error}."
            ) from None


def run(attack: Attack, target: Target, x: Tensor, y: Tensor, ball: Ball, given: Values) -> Tensor:
    search, x, y = attack.search, x.clone(), y.clone()  # it may work in place
    assert callable(search)
    if isinstance(search, torchattacks.attack.Attack):
        with _aimed_at(target, search):
            images = search(x, y)
    else:
        norm = {"norm": ball.norm} if "norm" in inspect.signature(search).parameters else {}
        with _without_gradient(target) if attack.sees == "logits" else torch.enable_grad():
            images = search(target, x, y, ball.eps, **norm | dict(given))
    if not isinstance(images, Tensor | np.ndarray) or tuple(images.shape) != x.shape:
        found = tuple(images.shape) if hasattr(images, "shape") else type(images).__name__
        raise ValueError(f"{attack.label} must return images of shape {tuple(x.shape)}: {found}.")
    return torch.as_tensor(images).detach()


@contextmanager
def _aimed_at(target: Target, attack: Any) -> Iterator[None]:
    """An object that was built on the model goes through `target`, which counts its passes.

    One that was built on another model is a transfer attack, and keeps it.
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


@contextmanager
def _without_gradient(target: Target) -> Iterator[None]:
    with target.register_forward_hook(lambda _, __, logits: logits.detach()):
        yield
