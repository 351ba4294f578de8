"""`--dry-run`: time a few steps of each stage, and scale them to the whole."""

import time
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from reit_core.evaluation.results import Result
from reit_core.evaluation.sanity import SANITY_IMAGES
from reit_core.runtime.devices import frozen, synchronize, true_float32
from reit_core.runtime.seeds import digest
from reit_core.training.batches import Batches
from reit_core.training.checkpoints import save_checkpoint
from reit_core.training.loop import train
from reit_core.training.settings import TrainSettings
from reit_study.experiments.models import Trained, initial_model
from reit_study.experiments.store import CHECKPOINT, Record
from reit_study.experiments.study import Request, Study
from reit_study.settings.profiles import Settings

UNBROKEN = 0.5  # the assumed share of images on which an attack that stops early runs on
TIMED_STEPS = 3


def passes(name: str, s: dict[str, Any], classes: int, random: bool) -> tuple[float, float]:
    """Forward passes and input gradients per image."""
    share = 1.0 if random else UNBROKEN
    rivals = classes - 1
    if name in ("square", "averaged_square"):
        return s["n_queries"] * (UNBROKEN if name == "square" else share), 0
    if name == "onepixel":
        return (s["steps"] + 1) * (s["popsize"] + 1) * UNBROKEN, 0
    if name == "deepfool":
        return 0, min(s["steps"], 5) * classes * UNBROKEN
    if name == "autoattack":
        return s["n_queries"] * UNBROKEN, (10 + 30 * rivals) * UNBROKEN
    if name == "eot_apgd":
        return 0, 2 * s["steps"] * (s["draws"] if random else share)
    if name == "mean_field":
        return s["n_queries"] * share, s["steps"] * (1 + min(s["targets"], rivals)) * share
    steps = s.get("steps", name == "fgsm") * (UNBROKEN if name == "cw" else 1)
    return 0, steps * (s.get("eot_iter", 1) if random else 1)


class DryRun(Study):
    """Its records hold the expected seconds, and placeholders that let the notebook run on."""

    def _train(self, request: Request, settings: Settings, label: str) -> tuple[Record, str]:
        model = initial_model(settings, self.data, request["method"], 0)
        recipe = settings.model_dump(include=set(TrainSettings.model_fields))
        recipe |= {"max_steps": TIMED_STEPS + 1, "epochs": TIMED_STEPS + 1, "eps_ramp": (0, 0)}
        moments: list[float] = []
        # The first step pays for workers and compiling, so only the later ones count.
        with register_optimizer_step_post_hook(lambda *_: moments.append(self._now())):
            run = train(model, self.data.train, device=str(self.device), progress=label, **recipe)
        batches = Batches(self.data.train, settings, 0, self.device)
        first = len(moments) // (TIMED_STEPS + 1) - 1  # a step may have two optimisers
        seconds = (moments[-1] - moments[first]) / TIMED_STEPS * batches.total
        forward, gradient = self._rates(model, settings.micro_batch or settings.batch_size)
        epochs = -(-batches.total // batches.per_epoch)
        seconds += epochs * len(self.data.validation) * (2 * forward + 10 * gradient)
        history = [run.history[-1] | {"clean": 0.0, "robust": 0.0}]
        record = self._record(request, seconds, vars(run) | {"history": history, "weights": ""})
        save_checkpoint(model, self.store.folder(record["key"]) / CHECKPOINT)
        return record, "estimated"

    def _attack(self, request: Request, model: Trained) -> tuple[Record, str]:
        count, seconds = len(self.data.test.head(request["images"])), 0.0
        random = model.record["request"]["method"] == "reit" or "input_noise" in model.changes
        draws = request["draws"] if random else 1
        batch = {"onepixel": 10, "deepfool": 1}.get(request["attack"]) or request["batch_size"]
        with model.opened(self.device) as module:
            forward, gradient = self._rates(module, min(batch, count))
        results = {}
        for name, settings in request["settings"].items():
            forwards, gradients = passes(name, settings, len(self.data.classes), random)
            images = count
            if name == "eot_apgd" and request["attack"] == "adaptive":
                images += min(count, SANITY_IMAGES)
            seconds += images * ((forwards + draws) * forward + gradients * gradient)
            results[name] = Result(name, request["eps"], settings, 1, [0] * count).to_dict()
        return self._record(request, seconds, results), "estimated"

    def _measure(self, request: Request, *args: Any) -> tuple[Record, str]:
        rounds = request["arguments"].get("rounds")
        shortened = request | {"arguments": request["arguments"] | {"rounds": 1}}
        record, _ = super()._measure(shortened if rounds else request, *args)
        return record | {"seconds": record["seconds"] * ((rounds or 1) + 1) / 2}, "estimated"

    def _record(self, request: Request, seconds: float, result: Any) -> Record:
        record = {"key": digest(request), "request": request, "seconds": seconds, "result": result}
        return record | {"hardware": self.store.hardware, "commit": None}

    def _now(self) -> float:
        synchronize(self.device)
        return time.perf_counter()

    def _rates(self, model: nn.Module, batch: int) -> tuple[float, float]:
        """Seconds per image for a forward pass and for an input gradient."""
        x = self.data.test[0][0].to(self.device).repeat(batch, 1, 1, 1)
        with frozen(model), true_float32(self.device):
            for _ in range(2):  # the first is a warm-up
                start = self._now()
                logits = model(x.requires_grad_())
                middle = self._now()
                torch.autograd.grad(logits.sum(), x)
                end = self._now()
        return (middle - start) / batch, (end - start) / batch
