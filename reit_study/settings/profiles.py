"""The profiles, which are named sets of settings, and a user's changes to them."""

from pathlib import Path
from typing import Any

from reit_study.settings.fields import Settings
from reit_support.settings import python_value, unknown

NOTEBOOKS = (
    "derivation",
    "table_s1",
    "table_s2",
    "audit",
    "controls",
    "ablations",
    "backbones",
    "cost",
)
# `defences` runs only when it is named, and `pretrained` also with the method `reit_calibrated`.
ALL_NOTEBOOKS = (*NOTEBOOKS, "defences", "pretrained")

_ON_A_CPU: dict[str, Any] = {
    "device": "auto",
    "weights": None,
    "trainer": "fgsm_rs",
    "optimizer": "muon",
    "weight_decay": 0.05,
    "schedule": "linear",
    "batch_size": 128,
    "crop_padding": 0,
    "eps_ramp": (0.1, 0.4),
    "precision": "float32",
    "compile": False,
    "released_code_images": None,
}
PROFILES: dict[str, dict[str, Any]] = {
    "quick": _ON_A_CPU
    | {
        "dataset": "digits",
        "backbone": "vit_micro",
        "epochs": 10,
        "lr": 0.01,
        "train_images": 5000,
        "validation_images": 64,
        "images": 400,
        "query_images": 60,
        "released_code_images": 60,
        "audit_images": 60,
        "query_sweep_images": 20,
        "sweep_images": 100,
        "queries": 400,
        "audit_steps": 10,
        "audit_draws": 4,
        "defence_queries": 400,
        "defence_steps": 10,
        "draws": 10,
        "eval_batch_size": 512,
        "retrained_stds": (0.3,),
        "backbones": ("vit_micro", "swin_micro"),
        "backbone_attacks": ("pgd",),
        "backbone_steps": 10,
        "slow_attack_images": 20,
        "timed_backbones": ("vit_micro", "swin_micro"),
        "timing_rounds": 2,
    },
    "cpu": _ON_A_CPU
    | {
        "backbone": "vit_mini",
        "epochs": 10,
        "lr": 0.004,
        "query_images": 1000,
        "audit_images": 256,
        "query_audit_images": 1000,
        "query_sweep_images": 128,
        "backbones": ("vit_mini", "swin_mini"),
        "backbone_steps": 120,
        "slow_attack_images": 64,
    },
    "pretrained": _ON_A_CPU
    | {
        "backbone": "dinov2_s4",
        "weights": "facebook/dinov2-small",
        "methods": ("vanilla", "reit", "reit_calibrated"),
        "seeds": (0,),
        "epochs": 1,
        "batch_size": 64,
        "optimizer": "adamw",
        "lr": 3e-4,
        "validation_images": 500,
        "calibration_images": 64,
        "images": 1000,
        "query_images": 100,
        "audit_images": 100,
        "query_sweep_images": None,
        "sweep_images": 200,
        "draws": 10,
        "backbones": ("dinov2_s4",),
        "backbone_steps": 20,
        "slow_attack_images": 16,
    },
    # The paper's model, with a recipe and numbers of images that a CPU can finish.
    "deit": {
        "device": "auto",
        "seeds": (0,),
        "trainer": "n_fgsm",
        "epochs": 12,
        "restarts": (2, 6),
        "eps_ramp": (0.1, 0.4),
        "optimizer": "muon",
        "lr": 3e-3,
        "schedule": "linear",
        "micro_batch": 32,
        "clean_images": 10_000,
        "images": 2000,
        "query_images": 200,
        "onepixel_images": 1000,
        "released_code_images": 1000,
        "square_budgets": (10, 100, 300, 1000),
        "audit_images": 128,
        "query_audit_images": 200,
        "in_ball_images": 200,
        "eval_batch_size": 64,  # an attack resumes by chunks, and Square takes minutes for one
    },
    "paper": {},
}

# The settings that a data set brings with it, in any profile.
_LARGE_IMAGES = {"image_size": 224, "workers": 8}
DATASETS: dict[str, dict[str, Any]] = {
    "digits": {"image_size": 8, "eps": 2 / 16, "flip": False},  # two of their 17 grey levels
    "imagenette": _LARGE_IMAGES,
    "imagenet": _LARGE_IMAGES | {"eps": 4 / 255},
}
_PAPER_ON_IMAGENET = {"epochs": 10, "milestones": (5, 8), "lr": 0.01}


def profile_settings(profile: str = "quick", **overrides: Any) -> Settings:
    """A profile, adjusted to its data set, with the user's values on top."""
    if str(profile) not in PROFILES:
        raise ValueError(unknown("profile", str(profile), PROFILES))
    values = PROFILES[profile] | {"profile": profile}
    dataset = str(overrides.get("dataset", values.get("dataset", "cifar10")))
    if python_value(overrides.get("data")) is not None and dataset == "digits":
        dataset = "cifar10"  # a folder of photographs is treated as CIFAR is
    values |= DATASETS.get(dataset, {}) | {"dataset": dataset}
    if (profile, dataset) == ("paper", "imagenet"):
        values |= _PAPER_ON_IMAGENET
    return changed_settings(Settings.read(values), **overrides | {"dataset": dataset})


def changed_settings(settings: Settings, /, **changes: Any) -> Settings:
    """Apply the changes. A few settings follow a changed one, unless they are given too."""
    if changes.get("schedule") == "step":  # which has no cycles
        changes = {"restarts": ()} | changes
    changed = Settings.read(settings.model_dump() | changes)
    following: dict[str, Any] = {}
    stepped = settings if settings.schedule == "step" else Settings()  # whose milestones fit
    if changed.schedule == "step" and changed.epochs != stepped.epochs:
        following["milestones"] = _scaled_milestones(stepped, changed.epochs)
    new_backbone = changed.profile == "pretrained" and changed.backbone != settings.backbone
    if changed.weights is not None and (settings.weights is None or new_backbone):
        following["statistics"] = "auto"  # other weights than the profile's bring their own
    return changed.model_copy(update={k: v for k, v in following.items() if k not in changes})


def _scaled_milestones(settings: Settings, epochs: int) -> tuple[int, ...]:
    milestones, earliest = [], 2  # the first epoch, at least, has the full rate
    for milestone in sorted(settings.milestones):
        milestones.append(max(round(milestone * epochs / settings.epochs), earliest))
        earliest = milestones[-1] + 1
    return tuple(milestones)


def departures(settings: Settings) -> dict[str, tuple[Any, Any]]:
    """Each setting that differs from the profile, with its value and the profile's."""
    ours, profile = settings.portable(), profile_settings(settings.profile).portable()
    for key in ("data", "weights"):  # pages are shared, so they show no full paths
        if getattr(settings, key) != ours[key]:
            ours[key] = Path(getattr(settings, key)).name
    if settings.splits is not None:
        ours["splits"] = "chosen by hand"
    return {key: (value, profile[key]) for key, value in ours.items() if value != profile[key]}
