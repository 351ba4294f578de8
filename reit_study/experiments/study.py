"""A study trains, attacks and measures for a notebook, and reuses what its store already has."""

import json
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from reit_audit.attacks.catalog import read_attacks
from reit_audit.attacks.table import ATTACKS
from reit_audit.evaluation import EvaluationWarning, evaluate
from reit_audit.results import Result
from reit_audit.resuming import definition
from reit_core.acceleration.fast_pass import wants_compile
from reit_core.method.calibration import term_sizes
from reit_core.method.entangle import weights_of
from reit_core.training.checkpoints import save_checkpoint
from reit_core.training.loop import train
from reit_core.training.settings import EXECUTION, TrainSettings
from reit_core.training.step import uses_bf16
from reit_study.data.datasets import Data
from reit_study.experiments import identities, migrations
from reit_study.experiments.fresh import end_fresh_run
from reit_study.experiments.methods import BUILT_IN, Change, Method
from reit_study.experiments.models import Trained, data_of, first_images, initial_model
from reit_study.experiments.requests import (
    STARTING_POINT,
    Record,
    Request,
    attack_request,
    plain_values,
    request_id,
    stages_of,
    training_request,
)
from reit_study.experiments.store import CHECKPOINT, WORK, Store
from reit_study.report import wording
from reit_study.report.report import Report
from reit_study.settings.fields import METHOD_LABELS, TOKEN_ARGUMENTS, Settings
from reit_study.settings.profiles import changed_settings
from reit_support import ranks
from reit_support.devices import choose_device, describe, true_float32
from reit_support.files import json_text, write_json
from reit_support.identity import Identity, differences, revisions
from reit_support.seeds import digest, seeded
from reit_support.settings import Count, Natural, read_value, unknown

METHODS = {name: METHOD_LABELS[name] for name in ("vanilla", "reit")}  # those of the paper
# What `train` does with a change of each setting.
_WHOLE_STUDY = {"profile", "device", "dataset", "data", "splits", "classes", "image_size"}
_IN_THE_RECIPE = {*TrainSettings.model_fields, *STARTING_POINT, "seeds"}
_READ_BY_TRAINING = {*_IN_THE_RECIPE, *TOKEN_ARGUMENTS, "calibration_ratio", "calibration_images"}


class Study:
    """`train`, `attack` and `measure` each make a request, and return its stored or new result."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        out: Path | None,
        fresh_since: float | None = None,
        keep: str | None = None,
        deadline: float | None = None,
    ) -> None:
        self.name, self.settings, self.out = name, settings, out
        self.fresh_since, self.keep, self.deadline = fresh_since, keep, deadline
        self.served: dict[str, tuple[str, Record, str]] = {}  # by request: label, record, status
        self.report = Report(name, self.describe, out)
        self.catalog = ATTACKS  # with the user's own attacks of the latest request
        self._methods = {method.name: method for method in map(Method.named, settings.methods)}

    def __fingerprint__(self) -> Any:
        """What counts if a user's function reaches the study itself."""
        settings = {k: v for k, v in self.settings.portable().items() if k not in EXECUTION}
        splits = self.data.train, self.data.validation, self.data.test
        return settings | {"device": None}, [split.digest for split in splits]

    @cached_property
    def device(self) -> torch.device:
        device = choose_device(self.settings.device)
        ranks.join(device, self.name)
        return device

    @cached_property
    def data(self) -> Data:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            data = data_of(self.settings)
        for warning in caught:
            self.report.warn(str(warning.message))
        return data

    @cached_property
    def store(self) -> Store:
        assert self.out is not None
        hardware = describe(self.device)
        return Store(self.out / "store", hardware, self.fresh_since, self.keep, self.deadline)

    @property
    def methods(self) -> dict[str, str]:
        """Names and labels: those of the `methods` setting, then those that were added."""
        return {name: method.label for name, method in self._methods.items()}

    @property
    def data_name(self) -> str:
        return self.data.name

    @property
    def classes(self) -> int:
        return len(self.data.classes)

    @property
    def has_reported(self) -> bool:
        """Whether the paper's numbers belong beside ours. On a user's own data they do not."""
        return self.data_name in ("CIFAR-10", "digits")

    @property
    def is_the_papers(self) -> bool:
        """Whether the model, the data and the recipe are those that Table S1 was reported for."""
        ours, papers = (training_request("reit", 0, s) for s in (self.settings, Settings()))
        return self.data_name == "CIFAR-10" and ours == papers

    @property
    def hardware(self) -> str:
        """Where the results served so far were computed."""
        return "; ".join(sorted({record["hardware"] for _, record, _ in self.served.values()}))

    def describe(self) -> dict[str, str]:
        """The profile, data and model, which every caption names."""
        origin = "pretrained" if self.settings.weights else "from scratch"
        model = f"{wording.short_name(self.settings.backbone)}, {origin}"
        return {"profile": self.settings.profile, "data": self.data_name, "model": model}

    def introduce(self, paper: str) -> None:
        """Open a notebook with what the `paper` says, and with this run's model in words."""
        self.report.setting = wording.setting(self.settings, self.data_name)
        self.report.opening(paper, self.report.setting)

    def add_method(self, name: str, change: Change) -> None:
        """A method of your own, for `train(name)` and a row in Table S1.

        `change(model)` alters a new model in place, or returns another. It also gets some training
        `images` and the `settings`, if it has parameters of those names.
        """
        if name in BUILT_IN or name in METHOD_LABELS.values():
            raise ValueError(f"{name!r} is a built-in method. Give yours another name.")
        if not isinstance(name, str) or not callable(change):
            raise ValueError("add_method takes a name, and a function that changes a model.")
        self._methods[name] = Method(name, name, change)

    def initial_model(self, settings: Settings, method: str, seed: int) -> Any:
        return initial_model(settings, self.data, self._method(method), seed)

    def require_backbones(self, *backbones: str) -> None:
        """Stop now, not hours from now, if a backbone or its weights cannot be had."""
        for backbone in backbones:
            self.initial_model(changed_settings(self.settings, backbone=backbone), "reit", 0)

    def require_methods(self) -> None:
        """Stop now, not hours from now, if a method cannot make its model."""
        for method in self.methods:
            self.initial_model(self.settings, method, 0)

    def train(self, method: str, seed: int | None = None, **changes: Any) -> Trained:
        """A model of the named method, under the study's settings but for `changes`."""
        settings, chosen = changed_settings(self.settings, **changes), self._method(method)
        seed = settings.seeds[0] if seed is None else read_value("seed", seed, Natural)
        request = training_request(chosen.name, seed, settings)
        if others := self._other_changes(chosen, settings, changes):
            request["changes"] = others
        details = [str(value) for key, value in changes.items() if key in ("backbone", "trainer")]
        label = " ".join([chosen.label, *details, f"seed {seed}"])
        fixed = chosen.with_variables_fixed()
        record = self._serve(
            f"training {label}", request, lambda: self._train(request, settings, fixed, label)
        )
        rebuild = partial(self._rebuilt, fixed, settings, record)
        return Trained(label, record, self._checkpoint(record), method=chosen, rebuild=rebuild)

    def attack(self, model: Trained, name: Any, images: int | None, **given: Any) -> Result:
        """One attack, by name or your own, on the first `images` test images.

        `given` is `eps`, `norm`, `surrogates` (trained models) or the attack's own settings.
        """
        return self.audit(model, images, name, **given)[read_attacks(name)[0][0]]

    def audit(
        self, model: Trained, images: int | None, attack: Any = "adaptive", **given: Any
    ) -> dict[str, Result]:
        """The worst case of several attacks with its sanity checks, and each other one asked for.

        `attack` is as `evaluate`'s `attacks`, so ["adaptive", mine] adds your own to it. Among
        `given`, `settings` is as `evaluate`'s too, and holds the settings of several attacks.
        """
        names, self.catalog = read_attacks(attack)
        surrogates = list(given.pop("surrogates", ()))
        images = read_value("images", images, Count | None)
        models = [_model_request(each) for each in (model, *surrogates)]
        request = attack_request(
            models, names, self.catalog, images, self.settings, plain_values(given)
        )
        label = f"{', '.join(self.catalog[name].label for name in names)} on {model.label}"
        if model.changes:
            label += f", with another {' and '.join(model.changes)}"
        record = self._serve(label, request, lambda: self._attack(request, model, *surrogates))
        return {part: Result(**values) for part, values in record["result"].items()}

    def measure(self, function: Callable[..., Any], *models: Trained, **arguments: Any) -> Any:
        """The stored JSON value of `function(*models, images, **arguments)`.

        `images` are validation images on the device. Without models the call is
        `function(device, **arguments)`, and its value holds for this hardware only.
        """
        arguments = plain_values(arguments)
        if isinstance(arguments.get("seed"), float | str):
            arguments["seed"] = read_value("seed", arguments["seed"], Natural)
        request = {
            "kind": "measure",
            "function": function.__name__,
            "source": identities.source_digest(function),
            "models": [_model_request(model) for model in models],
            "arguments": arguments,
        }
        label = function.__name__.replace("_", " ")
        record = self._serve(label, request, lambda: self._measure(request, function, models))
        return record["result"]

    def starting_sizes(self, method: str) -> list[float]:
        """Before any training, the size of R over that of its layer's output, layer by layer."""
        seed = self.settings.seeds[0]
        start = training_request(self._method(method).name, seed, self.settings)
        request = {"kind": "measure", "function": "term_sizes", "models": [start], "arguments": {}}
        label = f"size of R in {self._method(method).label}"
        return self._serve(label, request, lambda: self._sizes(request, method, seed))["result"]

    def finish(self) -> None:
        """Write the records that this notebook used, and show where each came from."""
        if self.out is not None and ranks.rank() == 0:
            self._export(self.out / "results")
            end_fresh_run(self.out, self.name)
        records = [record for _, record, _ in self.served.values()]
        if kept := [record["kept"] for record in records if record.get("kept")]:
            changes = ", ".join(sorted({name for names in kept for name in names}))
            self.report.note(
                f"{len(kept)} of these results were kept although they differ in {changes}."
            )
        rows = [
            {"result": label, "status": status, "seconds": record["seconds"]}
            | {key: record[key] for key in ("hardware", "commit")}
            for label, record, status in self.served.values()
        ]
        counts = Counter(row["status"] for row in rows)
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        self.report.finish(f"Results: {summary}." if rows else "Nothing needed storing.", rows)

    def _method(self, name: str) -> Method:
        if name in self._methods:
            return self._methods[name]
        if name not in BUILT_IN:
            raise ValueError(unknown("method", str(name), {**BUILT_IN, **self._methods}))
        return Method.named(name)

    def _checkpoint(self, record: Record) -> Path | None:
        return self.store.folder(record["key"]) / CHECKPOINT

    def _serve(self, label: str, request: Request, get: Callable[[], tuple[Record, str]]) -> Record:
        """The store is asked every time, since code can change between two cells."""
        name = request_id(request) + request.get("source", "")  # two functions may share a name
        _, before, status = self.served.get(name, (label, None, None))
        if before is not None and status == "estimated":
            return before
        record, status = get()
        if before is None or before["key"] != record["key"]:
            self.served[name] = (label, record, status)
        return record

    def _data_under(self, settings: Settings) -> Data:
        """The study's data, of which one training may use another number of images."""
        sizes = (settings.train_images, settings.validation_images)
        if sizes == (self.settings.train_images, self.settings.validation_images):
            return self.data
        with warnings.catch_warnings(action="ignore"):  # the study's own data shows them
            return data_of(settings)

    def _other_changes(
        self, method: Method, settings: Settings, changes: dict[str, Any]
    ) -> dict[str, Any]:
        """The changes that only a user's method reads. One that nothing reads is refused."""
        others = {}
        for key in changes:
            if getattr(settings, key) == getattr(self.settings, key):
                continue
            if key in _WHOLE_STUDY or (method.built_in and key not in _READ_BY_TRAINING):
                raise ValueError(
                    f"Cannot change {key} for one training. Open another study with it, as in "
                    f"open_study(name, {key}=...)."
                )
            if not method.built_in and key not in _IN_THE_RECIPE:
                others[key] = settings.portable()[key]
        return others

    def _rebuilt(self, method: Method, settings: Settings, record: Record) -> torch.nn.Module:
        """A new model of a user's method, if the method still does what it did in training."""
        data, seed = self._data_under(settings), record["request"]["seed"]

        def build() -> tuple[torch.nn.Module, Identity]:
            model = initial_model(settings, data, method, seed)
            return model, identities.training_identity(
                model, method, data, settings.eps, self.device
            )[0]

        model, inputs = build()
        changed = differences(record["inputs"], inputs)
        if changed and not differences(inputs, build()[1]):  # unseeded noise is no edit
            raise ValueError(
                f"The method {method.name!r} has changed since this model was trained (in "
                f"{', '.join(changed)}). Train it again, or attack each model of a sweep before "
                "the method's configuration changes."
            )
        return model

    def _train(
        self, request: Request, settings: Settings, method: Method, label: str
    ) -> tuple[Record, str]:
        device, data, seed = self.device, self._data_under(settings), request["seed"]
        model = initial_model(settings, data, method, seed)
        inputs, witness = identities.training_identity(model, method, data, settings.eps, device)
        inputs |= migrations.format_1_inputs(model, data) | {
            "the training data": data.train.digest,
            "the validation data": data.validation.digest,
        }

        def compute(folder: Path) -> dict[str, Any]:
            run = train(
                model,
                data.train,
                data.validation,
                seed=seed,
                out=folder / WORK,
                keep=True,  # the store has decided which code may go on from this folder
                deadline=self.deadline,
                device=str(device),
                progress=f"training {label}",
                **settings.model_dump(include=set(TrainSettings.model_fields)),
            )
            kept = settings.portable()
            kept |= {"seeds": [seed], "data_name": data.name, "training_marks": data.marks}
            path, own = folder / CHECKPOINT, not method.built_in
            ranks.on_first_rank(
                lambda: save_checkpoint(model, path, settings=kept, needs_model=own)
            )
            # Like the hardware, `auto`'s choice is noted and not compared, so a store can move.
            bf16 = uses_bf16(settings.precision, model, device)
            return vars(run) | {"weights": digest(weights_of(model)), "bf16": bf16}

        return self.store.get(request, inputs, witness, compute)

    def _attack(self, request: Request, model: Trained, *surrogates: Trained) -> tuple[Record, str]:
        test = self.data.test.head(request["images"])
        own = {name: self.catalog[name] for name in request["own"]}
        attacks = [{n: own[n]} if n in own else n for n in (request["attack"], *request["further"])]
        given = {
            f"the code and values of {name}": definition(attack, request["settings"][name])
            for name, attack in own.items()
        }
        images = first_images(test, identities.PROBED_IMAGES)
        inputs, witness = identities.evaluation_identity(
            [model, *surrogates], given, images, self.device
        )
        inputs |= {f"what {n} may see and do": [a.sees, a.bounded] for n, a in own.items()}
        # Earlier releases could search in half precision, and those results must not answer.
        inputs |= {"the test data": test.digest, "the search's precision": "float32"}

        def compute(folder: Path) -> dict[str, Any]:
            # The warnings are in the results, and the notebooks show them.
            quiet = warnings.catch_warnings(action="ignore", category=EvaluationWarning)
            with ExitStack() as stack, quiet:
                module, *others = (
                    stack.enter_context(each.opened(self.device)) for each in (model, *surrogates)
                )
                results = evaluate(
                    module,
                    test,
                    attacks=attacks,
                    eps=request["eps"],
                    norm=request["norm"],
                    seed=request["seed"],
                    draws=request["draws"],
                    batch_size=request["batch_size"],
                    settings=request["settings"],
                    surrogates=others,
                    compile=wants_compile(self.settings.compile, self.device),
                    out=folder / WORK,
                    deadline=self.deadline,
                    progress=model.label,
                )
            return {name: result.to_dict() for name, result in results.items()}

        return self.store.get(request, inputs, witness | revisions(*stages_of(request)), compute)

    def _measure(
        self, request: Request, function: Callable[..., Any], models: tuple[Trained, ...]
    ) -> tuple[Record, str]:
        count = self.settings.eval_batch_size
        sample = first_images(self.data.validation, count) if models else torch.empty(0)
        own = {"the function's code and values": function}
        inputs, witness = identities.evaluation_identity(models, own, sample, self.device)
        inputs |= (
            {"the images": digest(sample)} if models else {"the hardware": self.store.hardware}
        )

        def compute(_: Path) -> Any:
            with ExitStack() as stack:
                opened = [stack.enter_context(model.opened(self.device)) for model in models]
                stack.enter_context(seeded("measure", model=torch.nn.ModuleList(opened)))
                stack.enter_context(true_float32(self.device))
                last = sample.to(self.device) if models else self.device
                value = function(*opened, last, **request["arguments"])
                return ranks.gather(json.loads(json.dumps(value)))[0]

        return self.store.get(request, inputs, witness, compute)

    def _sizes(self, request: Request, method: str, seed: int) -> tuple[Record, str]:
        model = self.initial_model(self.settings, method, seed)
        sample = first_images(self.data.validation, self.settings.calibration_images)
        inputs, witness = identities.training_identity(
            model, self._method(method), self.data, self.settings.eps, identities.CPU
        )
        inputs["the images"] = digest(sample)
        return self.store.get(
            request, inputs, witness, lambda _: list(term_sizes(model, sample).values())
        )

    def _export(self, folder: Path) -> None:
        for _, record, _ in self.served.values():
            write_json(folder / "records" / f"{record['key']}.json", "record", record)
        self.report.write(f"results/{self.name}.json", json_text("study", self._index()))

    def _index(self) -> dict[str, Any]:
        has_data = "data" in vars(self)  # a notebook that needs none has loaded none
        return {
            "settings": self.settings.portable() | migrations.SETTINGS_FORMAT,
            "data": self.data_name if has_data else None,
            "classes": self.classes if has_data else None,
            "records": {request: record["key"] for request, (_, record, _) in self.served.items()},
        }


def _model_request(model: Trained) -> dict[str, Any]:
    return model.record["request"] | {"at_inference": model.changes}
