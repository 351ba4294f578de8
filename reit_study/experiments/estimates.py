"""How long a training or an attack will take, from a few timed steps.

`--dry-run` and `reit check` both print these.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from reit_audit.attacks.plan import Task
from reit_audit.duration import Pace, now
from reit_core.acceleration.fast_pass import wants_compile
from reit_core.training.loop import train
from reit_core.training.settings import TrainSettings
from reit_study.settings.fields import Settings

TIMED_STEPS = 3


def of_training(
    model: nn.Module,
    sample: Any,
    settings: Settings,
    images: int,
    validation_images: int,
    device: torch.device,
) -> float:
    """Seconds, for so many images like those of `sample`. It changes the model's weights."""
    recipe = settings.model_dump(include=set(TrainSettings.model_fields))
    recipe |= {"max_steps": TIMED_STEPS + 1, "epochs": TIMED_STEPS + 1, "eps_ramp": (0, 0)}
    moments: list[float] = []
    with register_optimizer_step_post_hook(lambda *_: moments.append(now(device))):
        train(model, sample, device=str(device), progress=False, **recipe)
    # The first step pays for workers and compiling, so only the later ones count.
    optimizers = len(moments) // (TIMED_STEPS + 1)
    step = (moments[-1] - moments[optimizers - 1]) / TIMED_STEPS

    per_epoch = max(images // settings.batch_size, 1)
    steps = min(per_epoch * settings.epochs, settings.max_steps or math.inf)
    batch = _batch(sample, settings.micro_batch or settings.batch_size, device)
    validation = validation_images * Pace.of(model, batch, compile=False).validation
    return steps * step + math.ceil(steps / per_epoch) * validation


def of_attacks(
    models: Sequence[nn.Module],
    sample: Any,
    task: Task,
    settings: Settings,
    images: int,
    device: torch.device,
) -> float:
    """Seconds, for the first of the `models`. The others are its surrogates."""
    size = task.catalog[task.names[0]].call_size or min(settings.eval_batch_size, images)
    batch, (model, *others) = _batch(sample, size, device), models
    surrogates = [Pace.of(other, batch, compile=False).target for other in others]
    pace = Pace.of(model, batch, wants_compile(settings.compile, device) and size > 1, surrogates)
    return sum(pace.of_task(task, images, settings.draws))


def timed(job: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    start = now(device)
    value = job()
    return now(device) - start, value


def _batch(sample: Any, size: int, device: torch.device) -> Tensor:
    return sample[0][0].to(device).repeat(size, 1, 1, 1)
