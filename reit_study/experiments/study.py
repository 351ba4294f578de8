"""A study trains, attacks and measures for a notebook, and computes only what it does not have."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from reit_audit.attacks.catalog import read_attacks
from reit_audit.results import Result
from reit_core.training.settings import EXECUTION, TrainSettings
from reit_study.data.datasets import Data
from reit_study.experiments import identities, migrations
from reit_study.experiments.fresh import end_fresh_run
from reit_study.experiments.jobs import Attacking, Job, Measuring, StartingSizes, Training
from reit_study.experiments.methods import BUILT_IN, Change, Method
from reit_study.experiments.models import Trained, data_of, initial_model
from reit_study.experiments.records import COPIED, SHIPPED, Records, caveat
from reit_study.experiments.requests import (
    STARTING_POINT,
    Record,
    attack_request,
    plain_values,
    request_id,
    training_request,
)
from reit_study.experiments.store import CHECKPOINT, KEPT_KINDS, Store
from reit_study.report import wording
from reit_study.report.report import Report
from reit_study.settings.fields import METHOD_LABELS, TOKEN_ARGUMENTS, Settings
from reit_study.settings.profiles import changed_settings
from reit_support import ranks
from reit_support.devices import choose_device, describe
from reit_support.files import json_text, write_json
from reit_support.identity import our_edits
from reit_support.progress import duration_text, notice
from reit_support.settings import Count, Natural, read_value, unknown

METHODS = {name: METHOD_LABELS[name] for name in ("vanilla", "reit")}  # those of the paper
# What `train` does with a change of each setting.
_WHOLE_STUDY = {"profile", "device", "dataset", "data", "splits", "classes", "image_size"}
_IN_THE_RECIPE = {*TrainSettings.model_fields, *STARTING_POINT, "seeds"}
_READ_BY_TRAINING = {*_IN_THE_RECIPE, *TOKEN_ARGUMENTS, "calibration_ratio", "calibration_images"}


class Served(NamedTuple):
    label: str
    record: Record
    status: str  # "computed", "resumed", "reused", "kept", "shipped", "copied" or "estimated"


class Study:
    """`train`, `attack` and `measure` each make a request, and return its stored or new result.

    The user's own store answers first, and then the read-only `records`. What neither has is
    computed if the study `may_compute`. A `dry_run` estimates every request instead.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        out: Path | None,
        fresh_since: float | None = None,
        keep: str | None = None,
        deadline: float | None = None,
        *,
        records: Records | None = None,
        may_compute: bool = True,
        dry_run: bool = False,
    ) -> None:
        self.name, self.settings, self.out = name, settings, out
        self.fresh_since, self.keep, self.deadline = fresh_since, keep, deadline
        self.records, self.may_compute, self.dry_run = records, may_compute, dry_run
        self.served: dict[str, Served] = {}  # by request
        self.report = Report(name, self.describe, out)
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
        root = (self.out or Path("runs", self.settings.profile)) / "store"
        return Store(
            root, lambda: describe(self.device), self.fresh_since, self.keep, self.deadline
        )

    @property
    def has_data(self) -> bool:
        """Whether the images are loaded. Plotting records needs none, and downloads none."""
        return "data" in vars(self)

    @property
    def methods(self) -> dict[str, str]:
        """Names and labels: those of the `methods` setting, then those that were added."""
        return {name: method.label for name, method in self._methods.items()}

    @property
    def data_name(self) -> str:
        return self.records.data_name if self.records and not self._has_own_data else self.data.name

    @property
    def classes(self) -> int:
        if self.records and not self._has_own_data:
            return self.records.classes
        return len(self.data.classes)

    @property
    def _has_own_data(self) -> bool:
        is_given = any((self.settings.data, self.settings.splits, self.settings.classes))
        return is_given and not (self.records and self.records.origin == COPIED)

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
        for backbone in backbones if self.may_compute and self.records is None else ():
            self.initial_model(changed_settings(self.settings, backbone=backbone), "reit", 0)

    def require_methods(self) -> None:
        """Stop now, not hours from now, if a method cannot make its model."""
        for name, method in self._methods.items() if self.may_compute else ():
            if self.records is None or not method.built_in:
                self.initial_model(self.settings, name, 0)

    def train(self, method: str, seed: int | None = None, **changes: Any) -> Trained:
        """A model of the named method, under the study's settings but for `changes`."""
        settings, chosen = changed_settings(self.settings, **changes), self._method(method)
        seed = settings.seeds[0] if seed is None else read_value("seed", seed, Natural)
        request = training_request(chosen.name, seed, settings)
        if others := self._other_changes(chosen, settings, changes):
            request["changes"] = others
        details = [str(value) for key, value in changes.items() if key in ("backbone", "trainer")]
        label = " ".join([chosen.label, *details, f"seed {seed}"])
        job = Training(
            self, f"training {label}", request, (), settings, chosen.with_variables_fixed()
        )
        _, record, status = self._serve(job)
        if self.records and status == self.records.origin:
            path = self.records.checkpoint(record)
        else:
            path = self.store.folder(record["key"]) / CHECKPOINT
        rebuild = partial(replace(job).rebuilt, record)  # a copy, which holds no model
        return Trained(label, record, path, method=chosen, rebuild=rebuild)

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
        names, catalog = read_attacks(attack)
        models = model, *given.pop("surrogates", ())
        images = read_value("images", images, Count | None)
        request = attack_request(
            list(map(_model_request, models)),
            names,
            catalog,
            images,
            self.settings,
            plain_values(given),
        )
        label = f"{', '.join(catalog[name].label for name in names)} on {model.label}"
        if model.changes:
            label += f", with another {' and '.join(model.changes)}"
        own = {name: catalog[name] for name in request["own"]}
        record = self._serve(Attacking(self, label, request, models, own)).record
        results = {part: Result(**values) for part, values in record["result"].items()}
        return {part: result.head(images) if images else result for part, result in results.items()}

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
        return self._serve(Measuring(self, label, request, models, function)).record["result"]

    def starting_sizes(self, method: str) -> list[float]:
        """Before any training, the size of R over that of its layer's output, layer by layer."""
        chosen = self._method(method)
        start = training_request(chosen.name, self.settings.seeds[0], self.settings)
        request = {"kind": "measure", "function": "term_sizes", "models": [start], "arguments": {}}
        job = StartingSizes(
            self, f"size of R in {chosen.label}", request, (), self.settings, chosen
        )
        return self._serve(job).record["result"]

    def finish(self) -> None:
        """Write the records that this notebook used, and show where each came from."""
        records = [each.record for each in self.served.values()]
        read_only = [
            each.record for each in self.served.values() if each.status in (SHIPPED, COPIED)
        ]
        only_plotted = self.records is not None and len(read_only) == len(records)
        if self.out is not None and ranks.rank() == 0 and not only_plotted:
            self._export(self.out / "results")
            end_fresh_run(self.out / "store", self.name)
        if older := caveat(read_only):
            self.report.note(older)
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

    def _serve(self, job: Job) -> Served:
        """The store is asked every time, since code can change between two cells."""
        name = request_id(job.request) + job.request.get("source", "")  # two may share a name
        before = self.served.get(name)
        if self.dry_run:
            served = before or self._estimated(job)
        else:
            served = Served(job.label, *self._answer(job))
        if before is None or before.record["key"] != served.record["key"]:
            self.served[name] = served
        return served

    def _answer(self, job: Job) -> tuple[Record, str]:
        is_copied = self.records is not None and self.records.origin == COPIED
        can_be_read = not is_copied and all(model.path for model in job.models)
        if can_be_read and (self.records or not self.may_compute):
            has_own = self.store.has_finished(job.request)
            if has_own and (stored := self.store.find(job.request, *job.identity())):
                return stored
        if self.records and (record := self._from_records(self.records, job)):
            return record, self.records.origin
        if is_copied:
            raise ValueError(f"No copied record answers for {job.label}.")
        if not can_be_read:
            raise ValueError(
                f"We ship no record of {job.label}, and not the weights that it needs. To train "
                "them again, give --fresh (in a notebook, fresh = True)."
            )
        if not self.may_compute:
            raise ValueError(self._what_it_would_cost(job))
        return self.store.get(job.request, *job.identity(), job.compute)

    def _from_records(self, records: Records, job: Job) -> Record | None:
        found = filter(job.fits, records.answering(job.request))
        record = next((r for r in found if not self._has_own_data or job.has_the_data_of(r)), None)
        kind = job.request["kind"]
        if record and records.origin == SHIPPED and kind not in KEPT_KINDS[self.keep]:
            code = identities.TRAINING_CODE if kind == "train" else identities.ATTACKING_CODE
            if edited := our_edits(code):
                raise ValueError(
                    f"The shipped records were made without your edits of {', '.join(edited)}. "
                    "To compute with them, give --fresh. If they cannot matter, give --keep all "
                    '(in a notebook, fresh = True or keep = "all").'
                )
        return record

    def _what_it_would_cost(self, job: Job) -> str:
        seconds = self.records and self.records.seconds_like(job.request)
        cost = "can take hours"
        if seconds:
            cost = f"should take about {duration_text(seconds)} on a CPU, as ours did"
        is_local = self.settings.data is not None or self.settings.dataset == "digits"
        download = (
            "" if is_local else f", and downloads {self.settings.dataset} unless it is cached"
        )
        return (
            f"There is no result yet for {job.label}. Computing it {cost}{download}. More may "
            "follow, and dry_run = True estimates it all on this machine. To go ahead, set "
            'recompute = True in the first cell. To try a change quickly, set profile = "quick".'
        )

    def _estimated(self, job: Job) -> Served:
        key = f"estimate-{request_id(job.request)}"
        seconds, result = job.estimate(self.store.folder(key))
        notice(f"{job.label}: {duration_text(seconds)}")
        record = {"key": key, "request": job.request, "seconds": seconds, "result": result}
        record |= {"inputs": {}, "hardware": describe(self.device), "commit": None}
        return Served(job.label, record, "estimated")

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

    def _export(self, folder: Path) -> None:
        for _, record, _ in self.served.values():
            write_json(folder / "records" / f"{record['key']}.json", "record", record)
        self.report.write(f"results/{self.name}.json", json_text("study", self._index()))

    def _index(self) -> dict[str, Any]:
        has_data = self.has_data or self.records is not None  # a notebook may need none
        return {
            "settings": self.settings.portable() | migrations.SETTINGS_FORMAT,
            "data": self.data_name if has_data else None,
            "classes": self.classes if has_data else None,
            "records": {request: record["key"] for request, (_, record, _) in self.served.items()},
        }


def _model_request(model: Trained) -> dict[str, Any]:
    return model.record["request"] | {"at_inference": model.changes}
