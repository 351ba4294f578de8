"""Every attack by name, with its published settings. Importing this needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import create_model

from reit_core.runtime.settings import Count, Number, StrictSettings, unknown


@dataclass(frozen=True)
class Attack:
    label: str
    defaults: dict[str, Any] = field(default_factory=dict)
    stock: str | None = None  # the class in torchattacks; the defaults are its arguments
    sees: str = "weights"  # or "logits"
    bounded: bool = True  # within the L∞ ball
    misleads: str | None = None  # how, on a random model


_LUCKY = "takes one lucky miss for success and stops"
_STEP = {"alpha": None}  # ε/4, which is the paper's 2/255 at 8/255
_SQUARE = {"n_queries": 5000, "n_restarts": 1, "p_init": 0.8, "loss": "margin"}

ATTACKS = {
    "clean": Attack("clean", sees="nothing"),
    "fgsm": Attack("FGSM", {}, "FGSM"),
    "mifgsm": Attack("MI-FGSM", _STEP | {"steps": 5, "decay": 1.0}, "MIFGSM"),
    "pgd": Attack("PGD-10", _STEP | {"steps": 10}, "PGD"),
    "pgd20": Attack("PGD-20", _STEP | {"steps": 20}, "PGD"),
    "eot_pgd": Attack("EoT PGD-10", _STEP | {"steps": 10, "eot_iter": 2}, "EOTPGD"),
    "eot_pgd20": Attack("EoT PGD-20", _STEP | {"steps": 20, "eot_iter": 2}, "EOTPGD"),
    "onepixel": Attack(
        "OnePixel", {"pixels": 1, "steps": 10, "popsize": 10}, "OnePixel", "logits", False, _LUCKY
    ),
    "square": Attack("Square", _SQUARE | {"resc_schedule": True}, "Square", "logits", True, _LUCKY),
    "deepfool": Attack(
        "DeepFool", {"steps": 50, "overshoot": 0.02}, "DeepFool", bounded=False, misleads=_LUCKY
    ),
    "cw": Attack(
        "CW-L2",
        {"c": 1e-4, "kappa": 0.0, "steps": 1000, "lr": 0.01},
        "CW",
        bounded=False,
        misleads="stops when noise raises its loss, and keeps the smallest lucky miss",
    ),
    "autoattack": Attack(
        "AutoAttack (10-step APGD)",
        {"n_queries": 100},  # of its Square stage, as in the authors' released evaluation
        "AutoAttack",
        misleads="drops each image at its first lucky miss",
    ),
    "eot_apgd": Attack("EoT-APGD", {"steps": 100, "draws": 20}),
    "mean_field": Attack("mean-field transfer", {"steps": 100, "targets": 9, "n_queries": 5000}),
    "averaged_square": Attack("averaged Square", {"n_queries": 5000, "draws": 10}, sees="logits"),
    "adaptive": Attack("adaptive (worst case)"),
}
AUDIT = ("eot_apgd", "mean_field", "averaged_square")

_TYPES: dict[type, Any] = {int: Count, float: Number, type(None): Number | None}


def resolve_settings(
    names: Sequence[str], overrides: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """The checked settings of each named attack, and of those that `adaptive` runs."""
    for name in (*names, *overrides):
        if name not in ATTACKS:
            raise ValueError(unknown("attack", name, ATTACKS))
    if overrides.get("adaptive"):
        raise ValueError(f"`adaptive` has no settings of its own. Set those of {', '.join(AUDIT)}.")
    resolved = {}
    for name in (*names, *(AUDIT if "adaptive" in names else ())):
        fields: dict[str, Any] = {
            key: (_TYPES.get(type(value), type(value)), value)
            for key, value in ATTACKS[name].defaults.items()
        }
        model = create_model(name, __base__=StrictSettings, **fields)
        try:
            resolved[name] = model.read(dict(overrides.get(name, {}))).model_dump()
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return resolved
