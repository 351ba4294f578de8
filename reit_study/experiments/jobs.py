"""The three kinds of work in a study. Each has an identity, a computation and an estimate."""

import json
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from reit_audit.attacks.attack import Attack
from reit_audit.evaluation import EvaluationWarning, evaluate, read_task
from reit_audit.results import Result
from reit_audit.resuming import definition
from reit_core.acceleration.fast_pass import wants_compile
from reit_core.method.calibration import term_sizes
from reit_core.method.entangle import weights_of
from reit_core.training.checkpoints import save_checkpoint
from reit_core.training.guards import uses_batch_statistics
from reit_core.training.loop import train
from reit_core.training.settings import TrainSettings
from reit_core.training.step import uses_bf16
from reit_study.data.datasets import Data
from reit_study.experiments import estimates, identities, migrations
from reit_study.experiments.methods import Method
from reit_study.experiments.models import Trained, data_of, first_images, initial_model
from reit_study.experiments.requests import Record, Request, stages_of
from reit_study.experiments.store import CHECKPOINT, WORK
from reit_study.settings.fields import Settings
from reit_support import ranks
from reit_support.devices import describe, true_float32
from reit_support.identity import Identity, Settled, differences, revisions
from reit_support.progress import notice
from reit_support.reach import is_users
from reit_support.seeds import digest, seeded


class Place(Protocol):
    """What a job uses of its study. The data and the device are opened only when they are read."""

    settings: Settings
    deadline: float | None

    @property
    def data(self) -> Data: ...

    @property
    def device(self) -> torch.device: ...


@dataclass
class Job:
    study: Place
    label: str
    request: Request
    models: tuple[Trained, ...]  # that it works on

    def identity(self) -> tuple[Identity, Identity]:
        """Its inputs, and its witness."""
        raise NotImplementedError

    def compute(self, folder: Path) -> Any:
        """The result, as JSON values. Whatever lets it resume goes into `folder / WORK`."""
        raise NotImplementedError

    def estimate(self, folder: Path) -> tuple[float, Any]:
        """The expected seconds, and a placeholder for the result that lets a notebook run on."""
        raise NotImplementedError

    def fits(self, record: Record) -> bool:
        """Whether a record of this request is about these very models."""
        return record["inputs"].get("the weights", self._weights) == self._weights

    def has_the_data_of(self, record: Record) -> bool:
        """Whether the user's own data is what the record was made on."""
        return True

    @property
    def _weights(self) -> list[str]:
        return [model.record["result"]["weights"] for model in self.models]


@dataclass
class Training(Job):
    settings: Settings
    method: Method

    @cached_property
    def data(self) -> Data:
        """The study's, of which one training may use another number of images."""
        sizes = {
            (s.train_images, s.validation_images) for s in (self.settings, self.study.settings)
        }
        if len(sizes) == 1:
            return self.study.data
        with warnings.catch_warnings(action="ignore"):  # the study's own data shows them
            return data_of(self.settings)

    @cached_property
    def _start(self) -> nn.Module:
        return self._built()

    def _built(self) -> nn.Module:
        return initial_model(self.settings, self.data, self.method, self.request["seed"])

    def _identity_of(self, model: nn.Module) -> tuple[Identity, Identity]:
        eps, device = self.settings.eps, self.study.device
        return identities.training_identity(model, self.method, self.data, eps, device)

    def _data_identity(self) -> Identity:
        train, validation = self.data.train.digest, self.data.validation.digest
        return {"the training data": train, "the validation data": validation}

    def identity(self) -> tuple[Identity, Identity]:
        inputs, witness = self._identity_of(self._start)
        inputs |= migrations.format_1_inputs(self._start, self.data) | self._data_identity()
        if uses_batch_statistics(self._start):
            inputs["micro_batch, which BatchNorm depends on"] = self.settings.micro_batch
        return inputs, witness

    def has_the_data_of(self, record: Record) -> bool:
        return self._data_identity().items() <= record["inputs"].items()

    def compute(self, folder: Path) -> dict[str, Any]:
        model, data, settings, device = self._start, self.data, self.settings, self.study.device
        run = train(
            model,
            data.train,
            data.validation,
            seed=self.request["seed"],
            out=Settled(folder / WORK),
            deadline=self.study.deadline,
            device=str(device),
            progress=self.label,
            **settings.model_dump(include=set(TrainSettings.model_fields)),
        )
        kept = settings.portable() | {"seeds": [self.request["seed"]]}
        kept |= {"data_name": data.name, "training_marks": data.marks}
        ranks.on_first_rank(lambda: self._save(folder, kept))
        # Like the hardware, `auto`'s choice is noted and not compared, so a store can move.
        bf16 = uses_bf16(settings.precision, model, device)
        return vars(run) | {"weights": digest(weights_of(model)), "bf16": bf16}

    def estimate(self, folder: Path) -> tuple[float, Any]:
        model, data, device = self._start, self.data, self.study.device
        sizes = len(data.train), len(data.validation)
        seconds = estimates.of_training(model, data.train, self.settings, *sizes, device)
        self._save(folder, None)
        history = [{"epoch": 1, "loss": 0.0, "clean": 0.0, "robust": 0.0}]
        result = {"history": history, "best_epoch": 1, "warnings": []}
        return seconds, result | {"weights": digest(weights_of(model))}

    def _save(self, folder: Path, settings: dict[str, Any] | None) -> None:
        own = not self.method.built_in
        save_checkpoint(self._start, folder / CHECKPOINT, settings=settings, needs_model=own)

    def rebuilt(self, record: Record) -> nn.Module:
        """A new model of a user's method, if the method still does what it did in training."""
        model = self._built()
        inputs, _ = self._identity_of(model)
        changed = differences(record["inputs"], inputs)
        # Unseeded noise is no edit.
        if changed and not differences(inputs, self._identity_of(self._built())[0]):
            raise ValueError(
                f"The method {self.method.name!r} has changed since this model was trained (in "
                f"{', '.join(changed)}). Train it again, or attack each model of a sweep before "
                "the method's configuration changes."
            )
        return model


@dataclass
class Attacking(Job):
    """The first of the `models` is attacked, and the others are its surrogates."""

    own: Mapping[str, Attack]  # the user's attacks

    def identity(self) -> tuple[Identity, Identity]:
        test = self.study.data.test.head(self.request["images"])
        given = {
            f"the code and values of {name}": definition(attack, self.request["settings"][name])
            for name, attack in self.own.items()
        }
        images, device = first_images(test, identities.PROBED_IMAGES), self.study.device
        inputs, witness = identities.evaluation_identity(self.models, given, images, device)
        inputs |= {f"what {n} may see and do": [a.sees, a.bounded] for n, a in self.own.items()}
        # Earlier releases could search in half precision, and those results must not answer.
        inputs |= {"the test data": test.digest, "the search's precision": "float32"}
        return inputs, witness | revisions(*stages_of(self.request))

    def has_the_data_of(self, record: Record) -> bool:
        test = self.study.data.test.head(record["request"]["images"])
        return bool(record["inputs"]["the test data"] == test.digest)

    def compute(self, folder: Path) -> dict[str, Any]:
        request, device = self.request, self.study.device
        # The warnings are in the results, and the notebooks show them.
        quiet = warnings.catch_warnings(action="ignore", category=EvaluationWarning)
        with ExitStack() as stack, quiet:
            module, *others = (stack.enter_context(each.opened(device)) for each in self.models)
            results = evaluate(
                module,
                self.study.data.test.head(request["images"]),
                attacks=self._attacks,
                surrogates=others,
                compile=wants_compile(self.study.settings.compile, device),
                out=Settled(folder / WORK),
                deadline=self.study.deadline,
                progress=self.models[0].label,
                **{
                    k: request[k]
                    for k in ("eps", "norm", "seed", "draws", "batch_size", "settings")
                },
            )
        return {name: result.to_dict() for name, result in results.items()}

    def estimate(self, folder: Path) -> tuple[float, Any]:
        request, device = self.request, self.study.device
        test = self.study.data.test.head(request["images"])
        for name in self.own:
            notice(f"The cost of your attack {name} is a guess.")
        task = read_task(self._attacks, request["settings"], request["eps"], request["norm"])
        with ExitStack() as stack:
            opened = [stack.enter_context(each.opened(device)) for each in self.models]
            seconds = estimates.of_attacks(
                opened, test, task, self.study.settings, len(test), device
            )
        blank = {name: Result(name, request["eps"], {}, 1, [0] * len(test)) for name in task.names}
        return seconds, {name: result.to_dict() for name, result in blank.items()}

    @property
    def _attacks(self) -> list[Any]:
        names = self.request["attack"], *self.request["further"]
        return [{name: self.own[name]} if name in self.own else name for name in names]


@dataclass
class Measuring(Job):
    function: Callable[..., Any]

    @cached_property
    def _sample(self) -> Tensor:
        if not self.models:
            return torch.empty(0)
        return first_images(self.study.data.validation, self.study.settings.eval_batch_size)

    def identity(self) -> tuple[Identity, Identity]:
        own, device = {"the function's code and values": self.function}, self.study.device
        inputs, witness = identities.evaluation_identity(self.models, own, self._sample, device)
        if self.models:
            return inputs | {"the images": digest(self._sample)}, witness
        return inputs | {"the hardware": describe(device)}, witness

    def fits(self, record: Record) -> bool:
        source = self.request["source"]
        is_this_text = not is_users(self.function) or migrations.measured_by(record, source)
        return is_this_text and super().fits(record)

    def compute(self, folder: Path) -> Any:
        return self._called(self.request["arguments"])

    def estimate(self, folder: Path) -> tuple[float, Any]:
        rounds = self.request["arguments"].get("rounds")
        arguments = self.request["arguments"] | ({"rounds": 1} if rounds else {})
        seconds, value = estimates.timed(lambda: self._called(arguments), self.study.device)
        return seconds * ((rounds or 1) + 1) / 2, value

    def _called(self, arguments: dict[str, Any]) -> Any:
        device = self.study.device
        with ExitStack() as stack:
            opened = [stack.enter_context(model.opened(device)) for model in self.models]
            stack.enter_context(seeded("measure", model=nn.ModuleList(opened)))
            stack.enter_context(true_float32(device))
            last = self._sample.to(device) if self.models else device
            return ranks.gather(json.loads(json.dumps(self.function(*opened, last, **arguments))))[
                0
            ]


@dataclass
class StartingSizes(Training):
    """It measures the model that the training would start from."""

    def _built(self) -> nn.Module:
        return initial_model(self.settings, self.data, self.method, self.settings.seeds[0])

    @cached_property
    def _sample(self) -> Tensor:
        return first_images(self.data.validation, self.settings.calibration_images)

    def identity(self) -> tuple[Identity, Identity]:
        inputs, witness = identities.training_identity(
            self._start, self.method, self.data, self.settings.eps, identities.CPU
        )
        return inputs | {"the images": digest(self._sample)}, witness

    def has_the_data_of(self, record: Record) -> bool:
        return bool(record["inputs"]["the images"] == digest(self._sample))

    def compute(self, folder: Path) -> Any:
        return list(term_sizes(self._start, self._sample).values())

    def estimate(self, folder: Path) -> tuple[float, Any]:
        return estimates.timed(lambda: self.compute(folder), identities.CPU)
