"""Running a notebook on stored records: those that ship with the project, or another machine's."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from reit_audit.results import Result
from reit_study.experiments import migrations
from reit_study.experiments.models import Trained
from reit_study.experiments.requests import Record, Request, request_id, stages_of
from reit_study.experiments.study import Study
from reit_study.report import verdicts, wording
from reit_study.resources import SHIPPED_RESULTS, shipped_results
from reit_study.settings.fields import Settings
from reit_support.files import read_json
from reit_support.identity import differences, revisions
from reit_support.reach import is_users

_STAGES = {
    "layer": "the method",
    "trainer": "the trainer",
    "attack": "the stock attacks",
    "worst case": "the adaptive attacks",
}


class ShippedStudy(Study):
    """Serves the records of one folder only. It reads no data set and computes nothing."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        out: Path | None,
        index: dict[str, Any],
        folder: Path = SHIPPED_RESULTS,
    ) -> None:
        super().__init__(name, settings, out)
        self.index, self.folder = index, folder
        self.origin = "shipped" if folder == shipped_results(settings.profile) else "copied"

    @classmethod
    def matching(cls, name: str, settings: Settings, out: Path | None) -> "ShippedStudy | None":
        """The shipped study, if every one of its settings is the one asked for."""
        study = cls.of_profile(name, settings.profile, out)
        return study if study and study.settings == settings else None

    @classmethod
    def of_profile(cls, name: str, profile: str, out: Path | None = None) -> "ShippedStudy | None":
        folder = shipped_results(profile)
        return cls.copied(name, folder, out) if (folder / f"{name}.json").exists() else None

    @classmethod
    def copied(cls, name: str, folder: Path, out: Path | None) -> "ShippedStudy":
        """The study of a `results` folder, under the settings that it was run with."""
        if not (folder / f"{name}.json").exists():
            raise FileNotFoundError(f"{folder} holds no finished run of {name} ({name}.json).")
        index = read_json(folder / f"{name}.json", "study")
        return cls(name, migrations.recorded_settings(index["settings"]), out, index, folder)

    @cached_property
    def records(self) -> dict[str, Record]:
        """By request."""
        return {request_id(record["request"]): record for record in self._all_records}

    @cached_property
    def _all_records(self) -> list[Record]:
        paths = [self.folder / "records" / f"{key}.json" for key in self.index["records"].values()]
        if missing := [path for path in paths if not path.exists()]:
            raise FileNotFoundError(f"{missing[0]} is missing. Copy the whole results folder.")
        return [migrations.read_entry(path) for path in paths]

    @property
    def data_name(self) -> str:
        return self.index["data"]

    @property
    def classes(self) -> int:
        # The oldest indexes do not count them.
        return self.index.get("classes") or (100 if self.data_name == "cifar100" else 10)

    def caveat(self) -> str:
        """A sentence on the stages whose revision has risen since the records were made."""
        changed = [
            words
            for stage, words in _STAGES.items()
            if any(
                differences(record["witness"], revisions(stage))
                for record in self.records.values()
                if stage in stages_of(record["request"])
            )
        ]
        if not changed:
            return ""
        return (
            f"We have changed {wording.listed(changed)} since these records were made, so a new "
            "run may give other numbers."
        )

    def require_backbones(self, *backbones: str) -> None:
        pass

    def require_methods(self) -> None:
        pass

    def _checkpoint(self, record: Record) -> Path | None:
        return None

    def _export(self, folder: Path) -> None:
        pass  # results/ holds only what was computed there

    def _serve(self, label: str, request: Request, get: Callable[[], Any]) -> Record:
        if "source" in request:  # a measurement, which `_measure` looks up with its function
            return super()._serve(label, request, get)
        record = self.records.get(request_id(request))
        if record is None:
            raise self._missing(label)
        return super()._serve(label, request, lambda: (record, self.origin))

    def _measure(
        self, request: Request, function: Callable[..., Any], models: tuple[Trained, ...]
    ) -> tuple[Record, str]:
        measurements = [r for r in self._all_records if r["request"]["kind"] == "measure"]
        found = [r for r in measurements if request_id(r["request"]) == request_id(request)]
        for record in found:
            if not is_users(function) or migrations.measured_by(record, request["source"]):
                return record, self.origin
        raise self._missing(f"this version of {function.__name__}" if found else function.__name__)

    def _missing(self, label: str) -> ValueError:
        advice = "To compute it, set recompute = True in the first cell."
        if self.origin == "copied" and (rows := self._plain_rows()):
            caption = "Accuracy in percent under each attack that these records hold."
            self.report.table(f"{self.name}_records", rows, caption)
            advice = f"The table {self.name}_records shows what they do hold. {advice}"
        return ValueError(f"No {self.origin} record answers for {label}. {advice}")

    def _plain_rows(self) -> list[dict[str, Any]]:
        """For records that an older notebook made, and that today's cannot plot."""
        return [
            {
                "method": request["model"]["method"],
                "seed": request["seed"],
                "at inference": str(request["model"]["at_inference"] or ""),
                "attack": name,
                "eps": request["eps"],
                "settings": str(values["settings"] or ""),
                "images": len(values["correct"]),
                "accuracy": verdicts.accuracy(Result(**values)),
            }
            for record in self._all_records
            if (request := record["request"])["kind"] == "attack"
            for name, values in record["result"].items()
        ]
