"""Every setting of a study, and the three profiles. A profile is settings and nothing else."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from reit_core.evaluation.catalog import ATTACKS
from reit_core.runtime.settings import (
    Count,
    Distinct,
    Listed,
    Natural,
    Number,
    Positive,
    unknown,
)
from reit_core.training.settings import Trainer, TrainSettings

NOTEBOOKS = ("derivation", "table_s1", "table_s2", "audit", "ablations", "backbones", "cost")
Text = Annotated[str, BeforeValidator(str)]  # papermill turns a folder named 2024 into a number
Filled = Field(min_length=1)


class Settings(TrainSettings):
    """The defaults are the `paper` profile on CIFAR-10."""

    profile: str = "paper"
    device: str = "cuda"

    dataset: Literal["digits", "cifar10", "cifar100", "imagenette", "imagenet"] = "cifar10"
    data: Text | None = None
    image_size: Count = 32
    train_images: Count | None = None
    validation_images: Count = 1000

    backbone: str = "deit_t"
    weights: Text | None = "timm"
    seeds: Annotated[tuple[Natural, ...], Listed, Distinct, Filled] = (0, 1, 2)

    std: Number = 0.1
    search_steps: Natural = 10
    search_step_size: Number = 0.01
    search_optimizer: Literal["sign", "adam"] = "sign"
    inference: Literal["entangled", "token"] = "entangled"
    renormalize: bool = True

    images: Count | None = None
    query_images: Count | None = None
    audit_images: Count = 1000
    sweep_images: Count = 1000
    queries: Count = 5000
    audit_steps: Count = 100
    audit_draws: Count = 20
    draws: Count = 20
    eval_batch_size: Count = 256

    retrained_stds: Annotated[tuple[Positive, ...], Listed, Distinct] = (0.03, 0.3)
    backbones: Annotated[tuple[str, ...], Listed, Distinct, Filled] = (
        *("vit_t", "vit_s", "deit_t", "deit_s", "swin_t", "swin_s"),
    )
    trainers: Annotated[tuple[Trainer, ...], Listed, Distinct, Filled] = (
        *("natural", "fgsm", "pgd", "trades"),
    )
    backbone_attacks: Annotated[tuple[str, ...], Listed, Distinct] = (
        *("fgsm", "mifgsm", "pgd", "deepfool", "cw", "autoattack"),
    )
    backbone_steps: Count | None = None
    slow_attack_images: Count = 1000
    timed_backbones: Annotated[tuple[str, str], Listed] = ("deit_t", "swin_t")
    timing_rounds: Count = 15

    @model_validator(mode="after")
    def _usable(self) -> Self:
        for name in self.backbone_attacks:
            if name not in ATTACKS:
                raise ValueError(unknown("attack", name, ATTACKS))
        if self.dataset == "digits" and self.image_size != 8:
            raise ValueError("The digits are 8 px, so image_size cannot change.")
        return self

    def portable(self) -> dict[str, Any]:
        """The settings without this machine's paths, for a record."""
        weights = self.weights if self.weights in (None, "timm") else "file"
        return self.model_dump(mode="json") | {"data": None, "weights": weights}

    def tokens(self) -> dict[str, Any]:
        """The arguments of `entangle`."""
        search = {
            key: getattr(self, f"search_{key}") for key in ("steps", "step_size", "optimizer")
        }
        return search | {key: getattr(self, key) for key in ("std", "inference", "renormalize")}

    def attack_settings(self) -> dict[str, dict[str, Any]]:
        """The budgets of the attacks whose cost a profile sets."""
        queries = {"n_queries": self.queries}
        return {
            "square": queries,
            "eot_apgd": {"steps": self.audit_steps, "draws": self.audit_draws},
            "mean_field": queries | {"steps": self.audit_steps},
            "averaged_square": queries,
        }


_FROM_SCRATCH: dict[str, Any] = {
    "device": "auto",
    "weights": None,
    "optimizer": "muon",
    "weight_decay": 0.05,
    "schedule": "linear",
    "batch_size": 128,
    "crop_padding": 0,
    "eps_ramp": (0.1, 0.4),
    "precision": "float32",
    "compile": False,
}
PROFILES: dict[str, dict[str, Any]] = {
    "quick": _FROM_SCRATCH
    | {
        "dataset": "digits",
        "backbone": "vit_micro",
        "trainer": "fgsm_rs",
        "epochs": 15,
        "lr": 0.01,
        "train_images": 5000,
        "images": 400,
        "query_images": 60,
        "audit_images": 60,
        "sweep_images": 200,
        "queries": 500,
        "audit_steps": 10,
        "audit_draws": 4,
        "draws": 10,
        "eval_batch_size": 512,
        "retrained_stds": (0.3,),
        "backbones": ("vit_micro", "swin_micro"),
        "backbone_attacks": ("fgsm", "mifgsm", "pgd"),
        "backbone_steps": 40,
        "slow_attack_images": 20,
        "timed_backbones": ("vit_micro", "swin_micro"),
        "timing_rounds": 2,
    },
    "cpu": _FROM_SCRATCH
    | {
        "backbone": "vit_mini",
        "trainer": "fgsm_rs",
        "epochs": 10,
        "lr": 0.004,
        "query_images": 1000,
        "audit_images": 256,
        "backbones": ("vit_mini", "swin_mini"),
        "backbone_steps": 120,
        "slow_attack_images": 64,
    },
    "paper": {},
}

# What follows from the data, in any profile.
_LARGE_IMAGES = {"image_size": 224, "workers": 8}
DATASETS: dict[str, dict[str, Any]] = {
    "digits": {"image_size": 8, "eps": 2 / 16, "flip": False},  # two of their 17 grey levels
    "imagenette": _LARGE_IMAGES,
    "imagenet": _LARGE_IMAGES | {"eps": 4 / 255},
}
_PAPER_ON_IMAGENET = {"epochs": 10, "milestones": (5, 8), "lr": 0.01}


def profile_settings(profile: str = "quick", **overrides: Any) -> Settings:
    """A profile, adjusted to its data set, with the user's values on top."""
    if profile not in PROFILES:
        raise ValueError(unknown("profile", str(profile), PROFILES))
    values = PROFILES[profile] | {"profile": profile}
    dataset = str(overrides.get("dataset", values.get("dataset", "cifar10")))
    if overrides.get("data") is not None and dataset == "digits":
        dataset = "cifar10"  # a folder of photographs is treated as CIFAR is
    values |= DATASETS.get(dataset, {})
    if (profile, dataset) == ("paper", "imagenet"):
        values |= _PAPER_ON_IMAGENET
    return Settings.read(values | overrides | {"dataset": dataset})
