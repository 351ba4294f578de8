"""One training loop for every objective, from a laptop to a cluster."""

import math
import os
import time
import warnings
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset

from reit_core.acceleration.fast_pass import wants_compile
from reit_core.method.calibration import drowning_warnings
from reit_core.method.entangle import token_mode, token_settings, weights_of
from reit_core.training.batches import Batches
from reit_core.training.guards import Guard, uses_batch_statistics
from reit_core.training.inputs import (
    ImageSet,
    as_dataset,
    checked_sample,
    contents,
    require_module,
)
from reit_core.training.settings import TrainSettings
from reit_core.training.state import RunState, start_probe
from reit_core.training.step import Objective, unfused_attention, uses_bf16
from reit_core.training.validation import training_warnings, validate
from reit_support import ranks
from reit_support.devices import choose_device, explaining_memory, ordinary_torch, repeatable
from reit_support.identity import Identity, Settled, code_identity, revisions
from reit_support.modes import in_mode, leave_inference_mode, set_mode
from reit_support.progress import notice, progress_bar
from reit_support.reach import is_users
from reit_support.seeds import digest, seeded
from reit_support.settings import number, read_value
from reit_support.stopping import OutOfTime, has_passed, stop_requests

_MEMORY_ADVICE = "Run again with a smaller micro_batch. What was saved is kept."
OUR_CODE = ("reit_support", "reit_core")
STEPS_BETWEEN_READINGS = 25  # reading the loss waits for the GPU


@dataclass
class Training:
    """What `train` returns. Each epoch has "epoch", "loss", "lr", "eps", "clean" and "robust"."""

    history: list[dict[str, float]]
    best_epoch: int
    seconds: float
    resumed: bool
    warnings: list[str]


@ordinary_torch()
def train(
    model: nn.Module,
    dataset: Any,
    validation: Any = None,
    *,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    device: str = "auto",
    progress: bool | str = True,
    keep: bool = False,
    deadline: float | None = None,
    **settings: Any,
) -> Training:
    """Train `model` in place on a Dataset of (float image in [0, 1], label).

    `settings` are the fields of `TrainSettings`. The model ends in eval mode, with the weights
    of the epoch that did best on `validation`, or of the last. With `out`, the same call resumes
    from that folder. It is refused if the settings, the data, the starting weights or the model's
    code have changed, and `keep` accepts any of the last three. At `deadline`, a value of
    `time.time()`, it saves there and raises `OutOfTime`. `progress` may be a title for the bar. Of
    a DataLoader, the data set and the batch size are used.
    """
    require_module(model)
    leave_inference_mode(model)
    if isinstance(dataset, DataLoader) and dataset.batch_size:
        settings.setdefault("batch_size", dataset.batch_size)
    dataset = as_dataset(dataset)
    validation = None if validation is None else as_dataset(validation)
    config = TrainSettings.read(settings)
    seed = read_value("seed", seed, Annotated[int | None, BeforeValidator(number)])
    target = choose_device(device)
    ranks.join(target)
    folder = None if out is None else Path(out).expanduser()
    if deadline is not None and folder is None:
        raise ValueError("With a deadline, give a folder as `out`, where the work is kept.")
    with ranks.holding(folder), explaining_memory(_MEMORY_ADVICE), token_mode(model, "single"):
        run = _Run(model.to(target), dataset, validation, config, seed, target)
        if folder is not None:
            run.state.restore(folder, None if isinstance(out, Settled) else run.witness, keep)
        resumed = run.state.step > 0
        if resumed:
            notice(f"Resuming training at step {run.state.step} of {run.batches.total}.")
        try:
            run.to_the_end(folder, progress, deadline)
        except BaseException:
            run.state.note_an_error()
            raise
    state = run.state
    model.load_state_dict(state.best_weights)
    set_mode(model, training=False)
    model.zero_grad()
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
    for done, (x, y) in enumerate(pieces, 1):
        postpone = isinstance(objective, DistributedDataParallel) and done < len(pieces)
        with objective.no_sync() if postpone else nullcontext():  # type: ignore[operator]
            loss = objective(x, y, eps) * (len(x) * share)
            loss.backward()
        total += loss.detach()
    nn.utils.clip_grad_norm_(objective.parameters(), clip_norm)
    for optimizer in optimizers:
        optimizer.step()
    return total


def _code_of(dataset: Any) -> list[Any]:
    """Its class and its transform, but not its paths or caches. The images count apart."""
    if isinstance(dataset, Subset):
        return _code_of(dataset.dataset)
    transform = getattr(dataset, "transform", None)
    return [type(dataset) if is_users(dataset) else None, transform]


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
        self.model, self.dataset, self.validation, self.config = model, dataset, validation, config
        self.seed, self.device = seed, device
        self.sample, self.classes = checked_sample(model, dataset, device)
        if validation is not None:
            checked_sample(model, validation, device)
        side = max(self.sample[0].shape[2:])
        if config.crop_padding > max(side, TrainSettings().crop_padding):
            raise ValueError(
                f"Cannot use crop_padding={config.crop_padding}: the images are {side} px."
            )
        self.batches = Batches(dataset, config, seed, device)
        bf16 = uses_bf16(config.precision, model, device)
        self.guard = Guard.of(model, self.sample[0], config)
        compiles = wants_compile(config.compile, device)
        self.objective = Objective(model, config, bf16, compiles, self.guard.quirks)
        self.state = RunState(model, config, self._identity(dataset))
        self.warnings: list[str] = []
        self._warn(drowning_warnings(model, self.sample[0]))

    def witness(self) -> Identity:
        """What decides the run beside its settings, under the names that a refusal shows."""
        sets = [each for each in (self.dataset, self.validation) if isinstance(each, ImageSet)]
        found = start_probe(self.model, self.sample[0], self.config.eps)
        own = {
            "the model's own source or attributes": self.model,
            "the data set's code": _code_of(self.dataset),
        }
        with in_mode(self.model, training=True):
            code = code_identity(own, OUR_CODE, self.sample[0][:2])
        return {
            **revisions("layer", "trainer") | found | code,
            "the training data": contents(self.dataset),
            "the validation data": "" if self.validation is None else contents(self.validation),
            # An ImageSet's digest is of the pixels as they were loaded, and they may be edited.
            "the pixels": digest([s.images for s in sets if isinstance(s.images, Tensor)]),
        }

    def _identity(self, dataset: Any) -> dict[str, Any]:
        shapes = {key: value.shape for key, value in weights_of(self.model).items()}
        data = (
            dataset.digest if isinstance(dataset, ImageSet) else digest(len(dataset), self.sample)
        )
        held_out = self.validation
        pieces = (
            {"micro_batch": self.config.micro_batch} if uses_batch_statistics(self.model) else {}
        )
        return (
            self.config.recipe()
            | pieces
            | {
                "seed": self.seed,
                "tokens": token_settings(self.model),
                "model": digest(shapes),
                "data": data,
                "validation": held_out.digest
                if isinstance(held_out, ImageSet)
                else len(held_out or ()),
            }
        )

    def to_the_end(self, folder: Path | None, progress: bool | str, deadline: float | None) -> None:
        state, config, total = self.state, self.config, self.batches.total
        save_seconds = state.usual_pause() if config.save_seconds is None else config.save_seconds
        title = progress if isinstance(progress, str) else "training"
        with ExitStack() as stack:
            stack.enter_context(in_mode(self.model, training=True))
            stack.enter_context(repeatable(self.sample[0], self.model))
            if self.objective.bf16 and self.device.type == "cpu":
                stack.enter_context(unfused_attention(self.model))
            objective: nn.Module = self.objective
            if ranks.world_size() > 1:
                objective = DistributedDataParallel(objective, broadcast_buffers=False)
            stop = stack.enter_context(stop_requests())
            bar = progress_bar(title, total, "step", done=state.step, show=bool(progress))
            stack.enter_context(bar)
            losses: list[Tensor] = []
            saved = read = time.monotonic()
            for x, y in stack.enter_context(closing(self.batches.starting_at(state.step))):
                if state.step <= 1:  # a head of zeros shows its gradient only after a step
                    self.guard.require_a_gradient()
                losses.append(self._step(objective, x, y))
                bar.update()
                due = time.monotonic() - saved >= save_seconds
                late = folder is not None and has_passed(deadline) and state.step < total
                stopping, late, saving = ranks.any_rank(stop.is_set() or late, late, due)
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
                if late:
                    raise OutOfTime
                if stopping:
                    kept = "Run the same command again to resume." if folder else ""
                    raise KeyboardInterrupt(f"Stopped at step {state.step} of {total}. {kept}")
        self._warn(self._doubts() + (self.guard.doubts() if self.validation is not None else []))

    def _schedule(self, step: int) -> dict[str, float]:
        epoch, cycle = step // self.batches.per_epoch + 1, self._cycle(step)
        share = (step - cycle.start + 0.5) / len(cycle)
        eps = self.config.eps if cycle.start else self.config.eps_at(share)
        return {"epoch": epoch, "lr": self.config.lr_at(epoch, share), "eps": eps}

    def _cycle(self, step: int) -> range:
        """The steps from the last restart to the next."""
        restarts = (epoch * self.batches.per_epoch for epoch in self.config.restarts)
        edges = [0, *(edge for edge in restarts if edge < self.batches.total), self.batches.total]
        return range(max(e for e in edges if e <= step), min(e for e in edges if e > step))

    def _step(self, objective: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        state, now = self.state, self._schedule(self.state.step)
        for optimizer in state.optimizers:
            if state.step == self._cycle(state.step).start:
                optimizer.state.clear()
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
            row |= validate(self.guard, self.validation, self.config, self.device)
            score = "clean" if self.config.trainer == "natural" else "robust"
            is_best = all(row[score] >= earlier.get(score, 0) for earlier in state.history)
        state.history.append(row)
        if is_best:
            state.best_epoch = len(state.history)
            state.best_weights = {k: v.clone() for k, v in weights_of(self.model).items()}
        if len(state.history) >= 3:
            self._warn(self._doubts())

    def _doubts(self) -> list[str]:
        images = len(self.validation or ()) or 1
        return training_warnings(self.state.history, self.classes, self.config, images)

    def _warn(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self.warnings:
                self.warnings.append(message)
                warnings.warn(message, stacklevel=1)
