"""The settings of one training run. The defaults are the paper's CIFAR recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from reit_core.runtime.settings import (
    MAX_IMAGE_SIZE,
    Count,
    Listed,
    Natural,
    Number,
    Positive,
    Radius,
    StrictSettings,
)

Trainer = Literal["natural", "fgsm", "fgsm_rs", "pgd", "trades"]

# These change how a run is carried out and not what it is, so it may resume with other values.
EXECUTION = {"micro_batch", "compile", "workers", "save_seconds"}


class TrainSettings(StrictSettings):
    trainer: Trainer = "pgd"
    eps: Radius = 8 / 255
    eps_ramp: Annotated[tuple[Number, Number], Listed] = (0, 0)  # ε rises between these shares
    attack_steps: Count = 10  # of ε/4 each
    beta: Number = 6.0

    epochs: Count = 40
    max_steps: Count | None = None
    batch_size: Count = 256
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: Positive = 0.1
    schedule: Literal["step", "linear"] = "step"
    milestones: Annotated[tuple[Count, ...], Listed] = (20, 30)  # epochs, counted from 1
    momentum: Annotated[Number, Field(lt=1)] = 0.9
    weight_decay: Number = 1e-4
    clip_norm: Positive = 1.0
    crop_padding: Annotated[Natural, Field(le=MAX_IMAGE_SIZE)] = 4
    flip: bool = True
    precision: Literal["auto", "float32", "bf16"] = "auto"

    micro_batch: Count | None = None
    compile: bool | None = None  # None compiles on a GPU only
    workers: Annotated[Natural, Field(le=1024)] = 0
    save_seconds: Number = 60.0

    @model_validator(mode="after")
    def _ramp_ends_within_the_run(self) -> Self:
        if not self.eps_ramp[0] <= self.eps_ramp[1] <= 1:
            raise ValueError("eps_ramp must be two rising shares of the run, such as [0.1,0.4]")
        return self

    def recipe(self) -> dict[str, Any]:
        """The training settings that decide the result."""
        return self.model_dump(mode="json", include=set(TrainSettings.model_fields) - EXECUTION)

    def lr_at(self, epoch: int, share: float) -> float:
        """The rate in `epoch` (from 1), when `share` of the run is done."""
        if self.schedule == "step":
            return self.lr * 0.1 ** sum(epoch >= milestone for milestone in self.milestones)
        return self.lr * min(share / 0.05, (1 - share) / 0.95)

    def eps_at(self, share: float) -> float:
        start, end = self.eps_ramp
        if share >= end:
            return self.eps
        return self.eps * (share - start) / (end - start) if share > start else 0.0
