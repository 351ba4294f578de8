"""`--dry-run`: time a few steps of each stage, and scale them to the whole."""

import math
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from reit_audit.duration import Pace, now
from reit_audit.results import Result
from reit_core.acceleration.fast_pass import wants_compile
from reit_core.method.entangle import weights_of
from reit_core.training.batches import Batches
from reit_core.training.checkpoints import save_checkpoint
from reit_core.training.loop import train
from reit_core.training.settings import TrainSettings
from reit_study.experiments.methods import Method
from reit_study.experiments.models import Trained
from reit_study.experiments.requests import Record, Request
from reit_study.experiments.store import CHECKPOINT
from reit_study.experiments.study import Study
from reit_study.settings.fields import Settings
from reit_support.progress import notice
from reit_support.seeds import digest

TIMED_STEPS = 3


class DryRun(Study):
    """Its records hold the expected seconds, and placeholders that let the notebook run on."""

    def _train(
        self, request: Request, settings: Settings, method: Method, label: str
    ) -> tuple[Record, str]:
        model = self.initial_model(settings, request["method"], 0)
        recipe = settings.model_dump(include=set(TrainSettings.model_fields))
        recipe |= {"max_steps": TIMED_STEPS + 1, "epochs": TIMED_STEPS + 1, "eps_ramp": (0, 0)}
        moments: list[float] = []
        with register_optimizer_step_post_hook(lambda *_: moments.append(now(self.device))):
            run = train(model, self.data.train, device=str(self.device), progress=label, **recipe)
        # The first step pays for workers and compiling, so only the later ones count.
        optimizers = len(moments) // (TIMED_STEPS + 1)
        step = (moments[-1] - moments[optimizers - 1]) / TIMED_STEPS

        batches = Batches(self.data.train, settings, 0, self.device)
        epochs = math.ceil(batches.total / batches.per_epoch)
        pace = self._pace(model, settings.micro_batch or settings.batch_size)
        seconds = batches.total * step + epochs * len(self.data.validation) * pace.validation
        history = [run.history[-1] | {"clean": 0.0, "robust": 0.0}]
        result = vars(run) | {"history": history, "weights": digest(weights_of(model))}
        record = self._record(request, seconds, result)
        is_own = not method.built_in
        save_checkpoint(model, self.store.folder(record["key"]) / CHECKPOINT, needs_model=is_own)
        return record, "estimated"

    def _attack(self, request: Request, model: Trained, *surrogates: Trained) -> tuple[Record, str]:
        attack, count = self.catalog[request["attack"]], len(self.data.test.head(request["images"]))
        for name in request["own"]:
            notice(f"The estimate leaves out your attack {name}, whose cost is unknown.")
        names = (request["attack"], *request["further"])
        with model.opened(self.device) as module:
            pace = self._pace(module, attack.call_size or min(request["batch_size"], count))
            expected = pace.of_attacks(
                names, request["settings"], count, request["draws"], bool(surrogates), self.catalog
            )
        results = {n: Result(n, request["eps"], {}, 1, [0] * count).to_dict() for n in names}
        return self._record(request, sum(expected.values()), results), "estimated"

    def _measure(self, request: Request, *args: Any) -> tuple[Record, str]:
        rounds = request["arguments"].get("rounds")
        shortened = request | {"arguments": request["arguments"] | {"rounds": 1}}
        record, _ = super()._measure(shortened if rounds else request, *args)
        return record | {"seconds": record["seconds"] * ((rounds or 1) + 1) / 2}, "estimated"

    def _record(self, request: Request, seconds: float, result: Any) -> Record:
        record = {"key": digest(request), "request": request, "seconds": seconds, "result": result}
        return record | {"inputs": {}, "hardware": self.store.hardware, "commit": None}

    def _pace(self, model: nn.Module, batch: int) -> Pace:
        images = self.data.test[0][0].to(self.device).repeat(batch, 1, 1, 1)
        compiles = wants_compile(self.settings.compile, self.device) and batch > 1
        return Pace(model, images, compile=compiles)
