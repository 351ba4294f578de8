"""A study: what a notebook asks for, served from the store or computed."""

import inspect
import json
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from reit_core.data.datasets import Data
from reit_core.evaluation.catalog import ATTACKS, resolve_settings
from reit_core.evaluation.evaluate import EvaluationWarning, evaluate
from reit_core.evaluation.results import Result
from reit_core.runtime import ranks
from reit_core.runtime.devices import choose_device, describe, true_float32
from reit_core.runtime.files import write_json
from reit_core.runtime.seeds import digest, seeded
from reit_core.training.acceleration import uses_bf16
from reit_core.training.checkpoints import save_checkpoint
from reit_core.training.loop import train
from reit_core.training.settings import TrainSettings
from reit_study.experiments.models import Trained, data_of, initial_model
from reit_study.experiments.store import CHECKPOINT, WORK, Record, Store
from reit_study.report.report import Report
from reit_study.resources import bare_code
from reit_study.settings.profiles import Settings

METHODS = {"vanilla": "vanilla", "reit": "ReiT"}  # and their labels
Request = dict[str, Any]


class Study:
    """Each method turns its arguments into a request, and returns what the record of it says."""

    def __init__(
        self, name: str, settings: Settings, out: Path | None, fresh_since: float | None = None
    ) -> None:
        self.name, self.settings, self.out, self.fresh_since = name, settings, out, fresh_since
        self.served: dict[str, tuple[str, Record, str]] = {}  # by request: label, record, status
        self.report = Report(name, self.describe, out)

    @cached_property
    def device(self) -> torch.device:
        device = choose_device(self.settings.device)
        ranks.join(device, self.name)
        return device

    @cached_property
    def data(self) -> Data:
        return data_of(self.settings)

    @cached_property
    def store(self) -> Store:
        assert self.out is not None
        return Store(self.out / "store", describe(self.device), self.fresh_since)

    @property
    def data_name(self) -> str:
        return self.data.name

    @property
    def has_reported(self) -> bool:
        """Whether the paper's numbers belong beside ours. On a user's own data they do not."""
        return self.data_name in ("CIFAR-10", "digits")

    @property
    def hardware(self) -> str:
        """Where the results served so far were computed."""
        return "; ".join(sorted({record["hardware"] for _, record, _ in self.served.values()}))

    def describe(self) -> dict[str, str]:
        """What every table and figure says about itself."""
        origin = "pretrained" if self.settings.weights else "from scratch"
        model = f"{self.settings.backbone}, {origin}"
        return {"profile": self.settings.profile, "data": self.data_name, "model": model}

    def require_backbones(self, *backbones: str) -> None:
        """Stop now, not hours from now, if a backbone or its weights cannot be had."""
        for backbone in backbones:
            initial_model(self._changed(backbone=backbone), self.data, "reit", 0)

    def train(self, method: str, seed: int | None = None, **changes: Any) -> Trained:
        """A "vanilla" or "reit" model, under the study's settings but for `changes`."""
        settings = self._changed(**changes)
        seed = settings.seeds[0] if seed is None else seed
        shared = ("backbone", "weights", "image_size", "train_images", "validation_images")
        request = {
            "kind": "train",
            "method": method,
            "seed": seed,
            "tokens": settings.tokens() if method == "reit" else None,
            "recipe": settings.recipe() | {key: settings.portable()[key] for key in shared},
        }
        details = [str(value) for key, value in changes.items() if key in ("backbone", "trainer")]
        label = " ".join([METHODS[method], *details, f"seed {seed}"])
        record = self._serve(
            f"training {label}", request, lambda: self._train(request, settings, label)
        )
        return Trained(label, record, self._checkpoint(record))

    def attack(self, model: Trained, name: str, images: int | None, **given: Any) -> Result:
        """One attack on the first `images` test images. `given` is `eps` or the attack's own."""
        return self._results(model, name, images, given)[name]

    def audit(self, model: Trained, images: int | None) -> dict[str, Result]:
        """`adaptive` with its sanity checks, and each attack that it is the worst case of."""
        return self._results(model, "adaptive", images, {})

    def measure(self, function: Callable[..., Any], *models: Trained, **arguments: Any) -> Any:
        """The stored JSON value of `function(*models, images, **arguments)`.

        `images` are validation images on the device. Without models the call is
        `function(device, **arguments)`, and its value holds for this hardware only.
        """
        request = {
            "kind": "measure",
            "function": function.__name__,
            "source": digest(_source(function).split()),
            "models": [_model_request(model) for model in models],
            "arguments": arguments,
        }
        label = function.__name__.replace("_", " ")
        record = self._serve(label, request, lambda: self._measure(request, function, models))
        return record["result"]

    def finish(self) -> None:
        """Write the records that this notebook used, and show where each came from."""
        if self.out is not None and ranks.rank() == 0:
            self._export(self.out / "results")
        rows = [
            {"result": label, "status": status, "seconds": record["seconds"]}
            | {key: record[key] for key in ("hardware", "commit")}
            for label, record, status in self.served.values()
        ]
        counts = Counter(row["status"] for row in rows)
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        self.report.finish(f"Results: {summary}." if rows else "Nothing needed storing.", rows)

    def _changed(self, **changes: Any) -> Settings:
        return Settings.read(self.settings.model_dump() | changes)

    def _checkpoint(self, record: Record) -> Path | None:
        return self.store.folder(record["key"]) / CHECKPOINT

    def _serve(self, label: str, request: Request, get: Callable[[], tuple[Record, str]]) -> Record:
        if digest(request) not in self.served:
            self.served[digest(request)] = (label, *get())
        return self.served[digest(request)][1]

    def _results(
        self, model: Trained, name: str, images: int | None, given: dict[str, Any]
    ) -> dict[str, Result]:
        eps, budgets = given.pop("eps", self.settings.eps), self.settings.attack_settings()
        request = {
            "kind": "attack",
            "attack": name,
            "model": _model_request(model),
            "images": images,
            "eps": eps,
            "seed": model.record["request"]["seed"],
            "draws": self.settings.draws,
            "batch_size": self.settings.eval_batch_size,
            "settings": resolve_settings([name], budgets | {name: budgets.get(name, {}) | given}),
        }
        label = f"{ATTACKS[name].label} on {model.label}"
        record = self._serve(label, request, lambda: self._attack(request, model))
        return {part: Result(**values) for part, values in record["result"].items()}

    def _train(self, request: Request, settings: Settings, label: str) -> tuple[Record, str]:
        device, data, seed = self.device, self.data, request["seed"]
        model = initial_model(settings, data, request["method"], seed)
        inputs = {
            "data": digest(data.train.digest, data.validation.digest, model.spec),
            "weights": digest(model.state_dict()),
            "bf16": uses_bf16(settings.precision, device),
        }

        def compute(folder: Path) -> dict[str, Any]:
            recipe = settings.model_dump(include=set(TrainSettings.model_fields))
            run = train(
                *(model, data.train, data.validation),
                **{"seed": seed, "out": folder / WORK, "device": str(device)} | recipe,
                progress=f"training {label}",
            )
            kept = settings.portable() | {"seeds": [seed], "data_name": data.name}
            ranks.on_first_rank(lambda: save_checkpoint(model, folder / CHECKPOINT, settings=kept))
            return vars(run) | {"weights": digest(model.state_dict())}

        return self.store.get(request, inputs, compute)

    def _attack(self, request: Request, model: Trained) -> tuple[Record, str]:
        test = self.data.test.head(request["images"])
        options = {key: request[key] for key in ("eps", "seed", "draws", "batch_size", "settings")}
        inputs = {"data": test.digest, "weights": model.record["result"]["weights"]}

        def compute(folder: Path) -> dict[str, Any]:
            # The warnings are in the results, and the notebooks show them.
            quiet = warnings.catch_warnings(action="ignore", category=EvaluationWarning)
            with model.opened(self.device) as module, quiet:
                results = evaluate(
                    *(module, test),
                    attacks=[request["attack"]],
                    out=folder / WORK,
                    progress=model.label,
                    **options,
                )
            return {name: result.to_dict() for name, result in results.items()}

        return self.store.get(request, inputs, compute)

    def _measure(
        self, request: Request, function: Callable[..., Any], models: tuple[Trained, ...]
    ) -> tuple[Record, str]:
        def compute(_: Path) -> Any:
            with ExitStack() as stack:
                given: list[Any] = [stack.enter_context(m.opened(self.device)) for m in models]
                stack.enter_context(seeded("measure", model=torch.nn.ModuleList(given)))
                stack.enter_context(true_float32(self.device))
                given.append(self._sample() if models else self.device)
                value = function(*given, **request["arguments"])
            return ranks.gather(json.loads(json.dumps(value)))[0]

        inputs: dict[str, Any] = {"hardware": describe(self.device)}
        if models:
            weights = [model.record["result"]["weights"] for model in models]
            inputs = {"data": digest(self._sample()), "weights": weights}
        return self.store.get(request, inputs | {"source": digest(_source(function))}, compute)

    def _sample(self) -> torch.Tensor:
        images = self.data.validation.head(self.settings.eval_batch_size)
        return torch.stack([images[row][0] for row in range(len(images))]).to(self.device)

    def _export(self, folder: Path) -> None:
        for _, record, _ in self.served.values():
            write_json(folder / "records" / f"{record['key']}.json", "record", record)
        content = {
            "settings": self.settings.portable(),
            "data": self.data_name if "data" in vars(self) else None,
            "records": {request: record["key"] for request, (_, record, _) in self.served.items()},
        }
        write_json(folder / f"{self.name}.json", "study", content)


def _source(function: Callable[..., Any]) -> str:
    return bare_code(textwrap.dedent(inspect.getsource(function)))


def _model_request(model: Trained) -> dict[str, Any]:
    return model.record["request"] | {"at_inference": model.changes}
