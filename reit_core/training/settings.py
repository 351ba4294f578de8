"""The settings of one training run. The defaults are the paper's CIFAR recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from reit_support.settings import (
    MAX_IMAGE_SIZE,
    Count,
    Listed,
    Natural,
    Number,
    Positive,
    Radius,
    StrictSettings,
)

Trainer = Literal["natural", "fgsm", "fgsm_rs", "n_fgsm", "pgd", "trades"]

# These decide how a run is computed and not its result, so it may resume with other values.
EXECUTION = {"micro_batch", "compile", "workers", "save_seconds"}


class TrainSettings(StrictSettings):
    model_config = ConfigDict(use_attribute_docstrings=True)

    trainer: Trainer = "pgd"
    """What the model learns from: `natural` (clean images), `fgsm`, `fgsm_rs` (FGSM from a random
    start, with a step of 1.25ε), `n_fgsm` (FGSM from noise within ±2ε, for long runs), `pgd` or
    `trades`."""
    eps: Radius = 8 / 255
    """How far an attack may move each pixel, in training and in a study's attacks."""
    eps_ramp: Annotated[tuple[Number, Number], Listed] = (0, 0)
    """The training ε rises from 0 to `eps` between these two fractions of the run."""
    attack_steps: Count = 10
    """The attack's steps, each of ε/4, in `pgd` and `trades`."""
    beta: Number = 6.0
    """The weight of TRADES' penalty."""

    epochs: Count = 40
    """Passes over the training images. Each drops its last partial batch."""
    max_steps: Count | None = None
    """Ends the run after this many steps, and fits the schedule to them."""
    batch_size: Count = 256
    """Images in a step, over all devices."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """`sgd`, `adamw`, or `muon` for the blocks' matrices with AdamW for the rest."""
    lr: Positive = 0.1
    """The highest learning rate."""
    schedule: Literal["step", "linear"] = "step"
    """`step` divides the rate by 10 at each milestone. `linear` raises it for 5% of the run, then
    lowers it to 0."""
    milestones: Annotated[tuple[Count, ...], Listed] = (20, 30)
    """Epochs, counted from 1. In a study they scale with `epochs` unless they are given."""
    restarts: Annotated[tuple[Count, ...], Listed] = ()
    """Splits a `linear` run into cycles: after each of these epochs, the schedule and the optimiser
    start again. Cycle k rises to `lr` / √k, and `eps_ramp` applies to the first cycle."""
    momentum: Annotated[Number, Field(lt=1)] = 0.9
    """SGD's momentum."""
    weight_decay: Number = 1e-4
    """The weight decay, for any optimiser."""
    clip_norm: Positive = 1.0
    """A gradient with a larger norm is scaled down to this one."""
    crop_padding: Annotated[Natural, Field(le=MAX_IMAGE_SIZE)] = 4
    """Pixels of border for a random crop. Streamed images get a random resized crop instead,
    unless this is 0."""
    flip: bool = True
    """Whether half of the training images are mirrored."""
    precision: Literal["auto", "float32", "bf16"] = "auto"
    """`float32` or `bf16`. `auto` is bf16 on a GPU that has it, and on a CPU that has it (AMX or
    AVX512-BF16) for a model of a million weights or more."""

    micro_batch: Count | None = None
    """Splits a batch into pieces of this size, to save memory. With BatchNorm, that changes the
    result."""
    compile: bool | None = None
    """Whether to use `torch.compile`. None means on a GPU only. A study's attacks follow it too."""
    workers: Annotated[Natural, Field(le=1024)] = 0
    """Processes that load streamed images."""
    save_seconds: Number | None = None
    """Seconds between two saves of the training state. None saves as often as half a gigabyte an
    hour allows, but at most once a minute and at least once an hour."""

    @model_validator(mode="after")
    def _ramp_ends_within_the_run(self) -> Self:
        if not self.eps_ramp[0] <= self.eps_ramp[1] <= 1:
            raise ValueError("eps_ramp must be two rising fractions of the run, such as [0.1,0.4]")
        return self

    @model_validator(mode="after")
    def _restarts_need_the_linear_schedule(self) -> Self:
        if self.restarts and self.schedule != "linear":
            raise ValueError("restarts needs schedule=linear. Set that, or restarts=[]")
        return self

    def recipe(self) -> dict[str, Any]:
        """The training settings that decide the result."""
        return self.model_dump(mode="json", include=set(TrainSettings.model_fields) - EXECUTION)

    def lr_at(self, epoch: int, share: float) -> float:
        """The learning rate in `epoch` (from 1), when the fraction `share` of its cycle is done."""
        if self.schedule == "step":
            return self.lr * 0.1 ** sum(epoch >= milestone for milestone in self.milestones)
        cycle = 1 + sum(epoch > restart for restart in set(self.restarts))
        return self.lr / cycle**0.5 * min(share / 0.05, (1 - share) / 0.95)

    def eps_at(self, share: float) -> float:
        """The training ε, when the fraction `share` of the run is done."""
        start, end = self.eps_ramp
        if share >= end:
            return self.eps
        return self.eps * (share - start) / (end - start) if share > start else 0.0
