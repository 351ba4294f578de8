"""Requests: the settings that decide one result, as JSON values.

A record holds its request in full. Requests are compared by what differs from today's defaults,
so a record made before a setting existed answers for that setting's default.
"""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from reit_audit.attacks.attack import Attack
from reit_audit.attacks.catalog import resolve_settings
from reit_audit.attacks.table import ATTACKS
from reit_audit.evaluation import read_bound
from reit_study.settings.fields import Settings
from reit_support.seeds import digest

Request = dict[str, Any]
Record = dict[str, Any]  # a request with its result, and where that came from
STARTING_POINT = (
    "backbone",
    "weights",
    "statistics",
    "enlarge_to",
    "image_size",
    "train_images",
    "validation_images",
)


def training_request(method: str, seed: int, settings: Settings) -> Request:
    portable = settings.portable()
    request = {
        "kind": "train",
        "method": method,
        "seed": seed,
        "tokens": settings.tokens() if method in ("reit", "reit_calibrated") else None,
        "recipe": settings.recipe() | {key: portable[key] for key in STARTING_POINT},
    }
    if method == "reit_calibrated":
        request["calibration"] = {
            "ratio": settings.calibration_ratio,
            "images": settings.calibration_images,
        }
    return request


def attack_request(
    models: list[Request],
    names: list[str],
    catalog: Mapping[str, Attack],
    images: int | None,
    settings: Settings,
    given: dict[str, Any],
) -> Request:
    """`models` are the attacked one and its surrogates.

    `given` holds `eps`, `norm`, the first attack's settings, and any attack's in `settings`.
    """
    model, *surrogates = models
    given, own = dict(given), [name for name in names if catalog[name].is_own]
    bound = read_bound(given.pop("eps", settings.eps), given.pop("norm", "Linf"))
    budgets = {k: v for k, v in settings.attack_settings().items() if k not in own}
    if not surrogates:  # it does not run, so its budget is no part of the request
        budgets.pop("transfer", None)
    by_attack = given.pop("settings", {})
    by_attack = by_attack | {names[0]: by_attack.get(names[0], {}) | given}
    for (
        name,
        values,
    ) in by_attack.items():  # a group's settings replace the profile's budgets
        for part in budgets.keys() & catalog[name].parts if name in catalog else ():
            budgets[part] = {k: v for k, v in budgets[part].items() if k not in values}
    for name, values in by_attack.items():
        budgets[name] = budgets.get(name, {}) | values
    # The other parts follow these, and run only on some models.
    resolved = resolve_settings(names, budgets, catalog)
    resolved = {name: resolved[name] for name in resolved if name in (*names, *budgets)}
    return {
        "kind": "attack",
        "attack": names[0],
        "further": names[1:],
        "own": own,
        "model": model,
        "images": images,
        "eps": bound.eps,
        "norm": bound.norm,
        "seed": model["seed"],
        "draws": settings.draws,
        "batch_size": settings.eval_batch_size,
        "settings": resolved,
    } | ({"surrogates": surrogates} if surrogates else {})


def request_id(request: Request) -> str:
    """Equal for two requests exactly if they ask for the same result."""
    return digest(_essence(_as_json(request)))


def stages_of(request: Request) -> tuple[str, ...]:
    """The stages of our code that decide a result. Each has a revision number."""
    if request["kind"] == "attack":
        names = {request["attack"], *request.get("further", ())} - {*request.get("own", ())}
        known = [ATTACKS[name] for name in names & ATTACKS.keys()]
        is_ours = any(attack.searches or attack.parts for attack in known)
        return ("layer", "attack", "worst case") if is_ours else ("layer", "attack")
    return ("layer", "trainer") if request["kind"] == "train" else ("layer",)


def plain_values(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's own."""
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain_values, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _as_json(value: Any) -> Any:
    """As it would be read from a record, and with 1.0 as 1."""

    def read_float(text: str) -> float | int:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.loads(json.dumps(value), parse_float=read_float)


def _without_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if k not in defaults or v != defaults[k]}


def _essence(request: Request) -> Request:
    essence = dict(request)
    if request["kind"] == "train":
        defaults = _training_defaults()
        essence["recipe"] = _without_defaults(request["recipe"], defaults["recipe"])
        if request["tokens"] is not None:
            essence["tokens"] = _without_defaults(request["tokens"], defaults["tokens"])
    elif request["kind"] == "attack":
        essence = _without_defaults(request, {"further": [], "own": [], "norm": "Linf"})
        essence["model"] = _essence(request["model"])
        if "surrogates" in request:
            essence["surrogates"] = [_essence(model) for model in request["surrogates"]]
        # Every part stays named, so a worst case that has gained an attack is another request.
        essence["settings"] = dict(request["settings"])
        for name in request["settings"].keys() - set(request.get("own", ())):
            defaults = _attack_defaults(name)
            essence["settings"][name] = _without_defaults(request["settings"][name], defaults)
    else:
        # The function's text is compared apart, so that a message can say that it was edited.
        essence = {key: value for key, value in request.items() if key not in ("text", "source")}
        essence["models"] = [_essence(model) for model in request["models"]]
    return essence


@cache
def _training_defaults() -> Request:
    return _as_json(training_request("reit", 0, Settings()))


@cache
def _attack_defaults(name: str) -> dict[str, Any]:
    defaults = resolve_settings([name], {})[name] if name in ATTACKS else {}
    return _as_json(defaults)
