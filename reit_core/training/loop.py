"""One training loop for every objective, from a laptop to a cluster."""

import math
import os
import time
import warnings
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from reit_core.data.datasets import Split
from reit_core.method.sampler import token_mode
from reit_core.runtime import ranks
from reit_core.runtime.devices import choose_device, explaining_memory, frozen
from reit_core.runtime.progress import notice, progress_bar
from reit_core.runtime.seeds import digest, seeded
from reit_core.runtime.signals import stop_requests
from reit_core.training.acceleration import compiled_blocks, uses_bf16
from reit_core.training.batches import Batches
from reit_core.training.checkpoints import token_settings
from reit_core.training.objectives import Objective
from reit_core.training.settings import TrainSettings
from reit_core.training.state import RunState
from reit_core.training.validation import training_warnings, validate

_MEMORY_ADVICE = "Run again with a smaller micro_batch. What was saved is kept."
STEPS_BETWEEN_READINGS = 25  # reading the loss waits for the GPU


@dataclass
class Training:
    """What `train` returns. Each epoch has "epoch", "loss", "lr", "eps", "clean" and "robust"."""

    history: list[dict[str, float]]
    best_epoch: int
    seconds: float
    resumed: bool
    warnings: list[str]


def train(
    model: nn.Module,
    dataset: Any,
    validation: Any = None,
    *,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    device: str = "auto",
    progress: bool | str = True,
    **settings: Any,
) -> Training:
    """Train `model` in place on a Dataset of (float image in [0, 1], label).

    `settings` are the fields of `TrainSettings`. The model ends in eval mode, with the weights
    of the epoch that did best on `validation`, or of the last. With `out`, the same call resumes
    from that folder. `progress` may be a title for the bar.
    """
    config = TrainSettings.read(settings)
    target = choose_device(device)
    ranks.join(target)
    folder = None if out is None else Path(out)
    with ranks.holding(folder), explaining_memory(_MEMORY_ADVICE), token_mode(model, "single"):
        run = _Run(model.to(target), dataset, validation, config, seed, target)
        if folder is not None:
            run.state.restore(folder)
        resumed = run.state.step > 0
        if resumed:
            notice(f"Resuming training at step {run.state.step} of {run.batches.total}.")
        with torch.enable_grad():
            run.to_the_end(folder, progress)
    state = run.state
    model.load_state_dict(state.best_weights)
    model.eval().zero_grad()
    return Training(state.history, state.best_epoch, state.seconds, resumed, run.warnings)


def take_step(
    objective: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    pieces: list[tuple[Tensor, Tensor]],
    eps: float,
    share: float,
    clip_norm: float,
) -> Tensor:
    """One update from micro-batches, where each image weighs `share`. Nothing waits for the GPU."""
    objective.zero_grad()
    total = pieces[0][0].new_zeros(())
    for number, (x, y) in enumerate(pieces, 1):
        postpone = isinstance(objective, DistributedDataParallel) and number < len(pieces)
        with objective.no_sync() if postpone else nullcontext():  # type: ignore[operator]
            loss = objective(x, y, eps) * (len(x) * share)
            loss.backward()
        total += loss.detach()
    nn.utils.clip_grad_norm_(objective.parameters(), clip_norm)
    for optimizer in optimizers:
        optimizer.step()
    return total


class _Run:
    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        validation: Any,
        config: TrainSettings,
        seed: int,
        device: torch.device,
    ) -> None:
        self.model, self.validation, self.config = model, validation, config
        self.seed, self.device = seed, device
        self.sample, self.classes = _checked_sample(model, dataset, device)
        if validation is not None:
            _checked_sample(model, validation, device)
        self.batches = Batches(dataset, config, seed, device)
        self.objective = Objective(model, config, uses_bf16(config.precision, device))
        identity = config.recipe() | {
            "seed": seed,
            "tokens": token_settings(model),
            "model": digest({key: value.shape for key, value in model.state_dict().items()}),
            "data": dataset.digest
            if isinstance(dataset, Split)
            else digest(len(dataset), self.sample),
            "validation": validation.digest
            if isinstance(validation, Split)
            else len(validation or ()),
        }
        self.state = RunState(model, config, identity)
        self.warnings: list[str] = []

    def to_the_end(self, folder: Path | None, progress: bool | str) -> None:
        state, config, total = self.state, self.config, self.batches.total
        title = progress if isinstance(progress, str) else "training"
        self.model.train()
        with ExitStack() as stack:
            if self.device.type == "cuda" if config.compile is None else config.compile:
                stack.enter_context(compiled_blocks(self.model, self._trial))
            objective: nn.Module = self.objective
            if ranks.world_size() > 1:
                objective = DistributedDataParallel(objective, broadcast_buffers=False)
            stop = stack.enter_context(stop_requests())
            bar = progress_bar(title, total, "step", done=state.step, show=bool(progress))
            stack.enter_context(bar)
            losses: list[Tensor] = []
            saved = read = time.monotonic()
            for x, y in stack.enter_context(closing(self.batches.starting_at(state.step))):
                losses.append(self._step(objective, x, y))
                bar.update()
                due = time.monotonic() - saved >= config.save_seconds
                stopping, saving = ranks.any_rank(stop.is_set(), due)
                saving = saving or stopping or state.step == total
                epoch_ends = state.step % self.batches.per_epoch == 0 or state.step == total
                if saving or epoch_ends or len(losses) == STEPS_BETWEEN_READINGS:
                    bar.set_postfix(loss=f"{self._read(losses):.3f}", refresh=False)
                    losses.clear()
                if epoch_ends:
                    self._end_epoch()
                state.seconds, read = state.seconds + time.monotonic() - read, time.monotonic()
                if saving and folder is not None:
                    ranks.on_first_rank(lambda: state.save(folder))
                if saving:
                    saved = time.monotonic()
                if stopping:
                    kept = "Run the same command again to resume." if folder else ""
                    raise KeyboardInterrupt(f"Stopped at step {state.step} of {total}. {kept}")
        self._warn()

    def _schedule(self, step: int) -> dict[str, float]:
        epoch, share = step // self.batches.per_epoch + 1, (step + 0.5) / self.batches.total
        lr = self.config.lr_at(epoch, share)
        return {"epoch": epoch, "lr": lr, "eps": self.config.eps_at(share)}

    def _step(self, objective: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        state, now = self.state, self._schedule(self.state.step)
        for optimizer in state.optimizers:
            optimizer.param_groups[0]["lr"] = now["lr"]
        size = self.config.micro_batch or len(x)
        pieces = list(zip(x.split(size), y.split(size), strict=True))
        share = ranks.world_size() / self.batches.size  # DistributedDataParallel averages
        with seeded(self.seed, "step", state.step, ranks.rank(), model=self.model):
            loss = take_step(
                objective, state.optimizers, pieces, now["eps"], share, self.config.clip_norm
            )
        state.step += 1
        return loss

    def _trial(self) -> None:
        """A step's passes at their real shape, with nothing changed."""
        count = min(self.config.micro_batch or 2**62, self.batches.size // ranks.world_size())
        x, y = (part[:1].repeat_interleave(count, 0) for part in self.sample)
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        try:
            with seeded("trial", model=self.model):
                self.objective(x, y, self.config.eps).backward()
        finally:
            for buffer, before in zip(self.model.buffers(), buffers, strict=True):
                buffer.copy_(before)

    def _read(self, losses: list[Tensor]) -> float:
        for per_rank in zip(*ranks.gather(torch.stack(losses).tolist()), strict=True):
            loss = sum(per_rank) / len(per_rank)
            if not math.isfinite(loss):
                raise FloatingPointError(
                    f"The loss is {loss} by step {self.state.step}. The last saved state is "
                    "intact. Lower lr, or set precision=float32."
                )
            self.state.epoch_loss += loss
        return loss

    def _end_epoch(self) -> None:
        state = self.state
        row = self._schedule(state.step - 1)
        row["loss"] = state.epoch_loss / ((state.step - 1) % self.batches.per_epoch + 1)
        state.epoch_loss = 0.0
        is_best = True
        if self.validation is not None:
            row |= validate(self.model, self.validation, self.config, self.device)
            score = "clean" if self.config.trainer == "natural" else "robust"
            is_best = all(row[score] >= earlier.get(score, 0) for earlier in state.history)
        state.history.append(row)
        if is_best:
            state.best_epoch = len(state.history)
            state.best_weights = {k: v.clone() for k, v in self.model.state_dict().items()}
        if len(state.history) >= 3:
            self._warn()

    def _warn(self) -> None:
        for message in training_warnings(self.state.history, self.classes, self.config):
            if message not in self.warnings:
                self.warnings.append(message)
                warnings.warn(message, stacklevel=1)


def _checked_sample(
    model: nn.Module, dataset: Any, device: torch.device
) -> tuple[tuple[Tensor, Tensor], int]:
    """A few images and labels, spread over the data set, and the model's number of classes."""
    if len(dataset) == 0:
        raise ValueError("The data set is empty.")
    with seeded("sample", model=model), frozen(model):
        items = [dataset[row] for row in range(0, len(dataset), max(1, len(dataset) // 16))]
        for image, _ in items:
            if not isinstance(image, Tensor) or not image.is_floating_point() or image.ndim != 3:
                raise ValueError(
                    "Each image must be a float tensor (C, H, W), as ToTensor() gives."
                )
            if not 0 <= image.min() <= image.max() <= 1:
                raise ValueError("Pixels must lie in [0, 1]. Normalise inside the model.")
        x = torch.stack([image for image, _ in items]).to(device)
        classes = model(x[:2]).shape[1]
    y = torch.tensor([int(label) for _, label in items], device=device)
    labels = dataset.labels if isinstance(dataset, Split) else y
    if not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(
            f"Labels must run from 0 to {classes - 1}: the model has {classes} logits."
        )
    return (x, y), classes
