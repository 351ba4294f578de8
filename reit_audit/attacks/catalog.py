"""The attacks that were asked for, a user's own among them, and their checked settings."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import torchattacks.attack
from pydantic import Field, create_model
from torch import Tensor

from reit_audit.attacks.attack import Attack, Values
from reit_audit.attacks.table import ATTACKS
from reit_support.batches import as_images
from reit_support.settings import Count, Number, StrictSettings, unknown

_TYPES: dict[type, Any] = {int: Count, float: Number, type(None): Number | None}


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
            taken |= {name, *ATTACKS[name].parts}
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
    if isinstance(item, Attack) and (item.search or item.perform or item.searches):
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
        if attack.search.attack_mode == "targeted(label)":
            raise ValueError(
                f"{attack.label} takes its labels as its targets, and it is given the true ones. "
                "Choose the targets with set_mode_targeted_by_function, or make it untargeted."
            )
    elif callable(attack.search):
        try:
            inspect.signature(attack.search).bind("model", "images", "labels", "eps", **settings)
        except TypeError as error:
            raise ValueError(
                f"{attack.label} must take (model, images, labels, eps) and its settings: {error}."
            ) from None


def resolve_settings(
    names: Sequence[str],
    overrides: Mapping[str, Values],
    attacks: Mapping[str, Attack] = ATTACKS,
) -> dict[str, dict[str, Any]]:
    """The checked settings of each named attack and of its parts.

    A worst case has no settings in the result. Each goes to the parts that have that setting, and
    were not given a value of their own.
    """
    for name in (*names, *overrides):
        if name not in attacks:
            raise ValueError(unknown("attack", name, attacks))
    given = {name: dict(values) for name, values in overrides.items()}
    parts = [part for name in names for part in attacks[name].parts]
    for name in [name for name in overrides if attacks[name].parts]:
        worst_case = attacks[name]
        if given[name] and not worst_case.defaults:
            listed = ", ".join(worst_case.parts)
            raise ValueError(f"`{name}` has no settings of its own. Set those of {listed}.")
        checked = _checked(name, worst_case, given[name])
        for part in worst_case.parts if name in names else ():
            shared = given[name].keys() & attacks[part].defaults.keys()
            given[part] = {key: checked[key] for key in shared} | given.get(part, {})
    for name in (*names, *parts):
        attack = attacks[name]
        given[name] = _inherited(attack, attacks, given) | given.get(name, {})
    return {
        name: {} if attacks[name].parts else _checked(name, attacks[name], given[name])
        for name in (*names, *parts)
    }


def _inherited(attack: Attack, attacks: Mapping[str, Attack], given: Mapping[str, Any]) -> Any:
    """What an attack takes from the one that it follows."""
    if attack.follows is None:
        return {}
    followed = attacks[attack.follows]
    values = _checked(attack.follows, followed, given.get(attack.follows, {}))
    if "n_queries" in attack.defaults:
        values["n_queries"] *= attack.defaults["n_queries"] // followed.defaults["n_queries"]
    return {key: value for key, value in values.items() if key in attack.defaults}


def _checked(name: str, attack: Attack, given: dict[str, Any]) -> dict[str, Any]:
    if callable(attack.search):  # its own signature decides
        return attack.defaults | given
    limited = {key: Annotated[Count, Field(le=limit)] for key, limit in attack.limits}
    fields: dict[str, Any] = {
        key: (limited.get(key, _TYPES.get(type(value), type(value))), value)
        for key, value in attack.defaults.items()
    }
    try:
        return create_model(name, __base__=StrictSettings, **fields).read(given).model_dump()
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
