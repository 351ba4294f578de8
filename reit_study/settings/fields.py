"""Every setting of a study, with its default and its checks."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from reit_audit.attacks.catalog import ATTACKS
from reit_core.runtime.settings import (
    Count,
    Distinct,
    ImageSize,
    Listed,
    Natural,
    Number,
    Positive,
    number,
    unknown,
)
from reit_core.training.settings import EXECUTION, Trainer, TrainSettings

METHOD_LABELS = {"vanilla": "vanilla", "reit": "ReiT", "reit_calibrated": "ReiT calibrated"}


def method_name(typed: str) -> str:
    """A built-in method by its name or its label, or a user's as FILE.py:FUNCTION."""
    if ":" in typed:
        function = typed.rpartition(":")[2]
        if function in METHOD_LABELS:
            raise ValueError(f"{function!r} is a built-in method. Give yours another name.")
        return typed
    name = re.sub(r"[ -]", "_", typed.lower())
    if name not in METHOD_LABELS:
        raise ValueError(f"{unknown('method', typed, METHOD_LABELS)} Your own is FILE.py:FUNCTION.")
    return name


def _text(value: Any) -> Any:
    if isinstance(value, float):  # papermill's reading of 2024.10, or of 1e3
        raise ValueError("it was read as a number, which may have changed it. Put it in quotes")
    return str(value)


def _one_or_each(value: Any) -> Any:
    """A single σ stays a number, since a list of one is for a model of one layer."""
    if isinstance(value, str) and not value.strip().startswith(("[", "(")):
        single = number(value)
        if isinstance(single, float):
            return single
    if getattr(value, "ndim", None) == 0 or isinstance(value, int | float):
        return value
    return _STDS.validate_python(value)


Text = Annotated[str, BeforeValidator(_text)]
Filled = Field(min_length=1)
MethodName = Annotated[str, AfterValidator(method_name)]
_STDS: Any = TypeAdapter(Annotated[tuple[Number, ...], Listed, Filled])


class Settings(TrainSettings):
    """The defaults are the `paper` profile on CIFAR-10."""

    profile: str = "paper"
    device: str = "cuda"

    dataset: Literal["digits", "cifar10", "cifar100", "imagenette", "imagenet"] = "cifar10"
    data: Text | None = None
    splits: dict[str, str] | str | None = None  # these two are read by `load_data`
    classes: list[Text] | Text | None = None
    image_size: ImageSize = 32
    train_images: Count | None = None
    validation_images: Count = 1000

    backbone: str = "deit_t"
    weights: Text | None = "timm"
    statistics: Literal["data", "weights"] = "data"
    enlarge_to: ImageSize | None = None
    seeds: Annotated[tuple[Natural, ...], Listed, Distinct, Filled] = (0, 1, 2)
    methods: Annotated[tuple[MethodName, ...], Listed, Distinct, Filled] = ("vanilla", "reit")

    std: Annotated[Number | tuple[Number, ...], BeforeValidator(_one_or_each)] = 0.1
    bias: bool = True
    search_steps: Natural = 10
    search_step_size: Number = 0.01
    search_optimizer: Literal["sign", "adam"] = "sign"
    inference: Literal["entangled", "token"] = "entangled"
    renormalize: bool = True
    calibration_ratio: Positive = 0.05
    calibration_images: Count = 256

    images: Count | None = None
    query_images: Count | None = None
    onepixel_images: Count | None = None
    released_code_images: Count | None = 10_000
    full_audit: bool = True
    audit_seeds: Count | None = None
    audit_images: Count = 1000
    query_audit_images: Count = 1000
    sweep_images: Count = 1000
    query_sweep_images: Count | None = 1000
    queries: Count = ATTACKS["square"].defaults["n_queries"]
    audit_steps: Count = ATTACKS["eot_apgd"].defaults["steps"]
    audit_draws: Count = ATTACKS["eot_apgd"].defaults["draws"]
    draws: Count = 20
    eval_batch_size: Count = 256
    search_precision: Literal["auto", "float32", "tf32", "float16"] = "auto"

    retrained_stds: Annotated[tuple[Positive, ...], Listed, Distinct] = (0.03, 0.3)
    backbones: Annotated[tuple[str, ...], Listed, Distinct, Filled] = (
        "vit_t",
        "vit_s",
        "deit_t",
        "deit_s",
        "swin_t",
        "swin_s",
    )
    trainers: Annotated[tuple[Trainer, ...], Listed, Distinct, Filled] = (
        "natural",
        "fgsm",
        "pgd",
        "trades",
    )
    backbone_attacks: Annotated[tuple[str, ...], Listed, Distinct] = (
        "fgsm",
        "mifgsm",
        "pgd",
        "deepfool",
        "cw",
        "autoattack",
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
        if len({name.rpartition(":")[2] for name in self.methods}) < len(self.methods):
            raise ValueError("Two of the methods have the same name.")
        if self.dataset == "digits" and self.image_size != 8:
            raise ValueError("The digits are 8 px, so image_size cannot change.")
        return self

    def portable(self) -> dict[str, Any]:
        """The settings without this machine's paths, for a record."""
        from reit_core.method.pretrained import is_hub_name  # `reit --help` must not load torch

        weights = self.weights
        if weights is not None and weights != "timm" and not is_hub_name(weights):
            weights = "file"
        methods = [Path(method).name for method in self.methods]
        paths = {"data": None, "splits": None, "weights": weights, "methods": methods}
        return self.model_dump(mode="json") | paths

    def deciding(self) -> dict[str, Any]:
        """The settings off their defaults, but for those that only choose what runs and how."""
        ours, defaults = self.portable(), Settings().portable()
        choosing = EXECUTION | {"device", "seeds", "methods"}
        return {k: v for k, v in ours.items() if v != defaults[k] and k not in choosing}

    def tokens(self) -> dict[str, Any]:
        """The arguments of `entangle`."""
        return {
            "std": list(self.std) if isinstance(self.std, tuple) else self.std,
            "steps": self.search_steps,
            "step_size": self.search_step_size,
            "optimizer": self.search_optimizer,
            "inference": self.inference,
            "renormalize": self.renormalize,
            "bias": self.bias,
        }

    def attack_settings(self) -> dict[str, dict[str, Any]]:
        """The budgets of the attacks whose cost a profile sets."""
        queries = {"n_queries": self.queries}
        return {
            "square": queries,
            "eot_apgd": {"steps": self.audit_steps, "draws": self.audit_draws},
            "mean_field": queries | {"steps": self.audit_steps},
            "averaged_square": queries,
            "single_square": queries,
            "wide_probes": queries,
        }
