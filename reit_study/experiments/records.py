"""Records that can only be read: those that ship with the project, or another machine's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from statistics import mean
from typing import Any

from reit_study.experiments import migrations
from reit_study.experiments.requests import Record, Request, request_id, stages_of
from reit_study.report import wording
from reit_study.resources import shipped_checkpoints, shipped_results
from reit_study.settings.fields import Settings
from reit_support.files import read_json, read_tensors
from reit_support.identity import differences, revisions
from reit_support.seeds import digest

SHIPPED, COPIED = "shipped", "copied"
_STAGES = {
    "layer": "the method",
    "trainer": "the trainer",
    "attack": "the stock attacks",
    "worst case": "the adaptive attacks",
}


@dataclass
class Records:
    origin: str  # SHIPPED or COPIED
    paths: list[Path]
    index: dict[str, Any]  # of a notebook that they were made for

    @cached_property
    def settings(self) -> Settings:
        return migrations.recorded_settings(self.index["settings"])

    @property
    def data_name(self) -> str:
        return self.index["data"]

    @property
    def classes(self) -> int:
        # The oldest indexes do not count them.
        return self.index.get("classes") or (100 if self.data_name == "cifar100" else 10)

    def answering(self, request: Request) -> Iterator[Record]:
        """The records of this request, and those of the same attack on more images."""
        found = self._by_request.get(_id_for_any_images(request), [])
        wanted = _images(request)
        enough = (record for record in found if _images(record["request"]) >= wanted)
        yield from sorted(enough, key=lambda record: _images(record["request"]))

    def checkpoint(self, record: Record) -> Path | None:
        """The weights of a training, if they came with its record."""
        if self.origin == COPIED:
            return None
        return _shipped_weights(self.settings.profile).get(record["result"]["weights"])

    def seconds_like(self, request: Request) -> float | None:
        """What a training, or this attack on as many images, took when these records were made."""
        alike = [
            record["seconds"] * _share_of_images(request, record)
            for record in self.all
            if all(
                record["request"].get(k) == request.get(k) for k in ("kind", "attack", "function")
            )
        ]
        return mean(alike) if alike else None

    @cached_property
    def all(self) -> list[Record]:
        if missing := [path for path in self.paths if not path.exists()]:
            raise FileNotFoundError(f"{missing[0]} is missing. Copy the whole results folder.")
        return [migrations.read_entry(path) for path in self.paths]

    @cached_property
    def _by_request(self) -> dict[str, list[Record]]:
        found: dict[str, list[Record]] = {}
        for record in self.all:
            found.setdefault(_id_for_any_images(record["request"]), []).append(record)
        return found


def shipped_for(settings: Settings) -> Records | None:
    records = shipped(settings.profile)
    return records if records and records.settings.dataset == settings.dataset else None


@cache
def shipped(profile: str) -> Records | None:
    """All that ships for a profile, whichever notebook asked for it."""
    folder = shipped_results(profile)
    if not (folder / "table_s1.json").exists():
        return None
    paths = sorted(folder.glob("records/*.json"))
    return Records(SHIPPED, paths, read_json(folder / "table_s1.json", "study"))


def copied(name: str, folder: Path) -> Records:
    """Those that a notebook used, from the `results` folder of its run."""
    if not (folder / f"{name}.json").exists():
        raise FileNotFoundError(f"{folder} holds no finished run of {name} ({name}.json).")
    index = read_json(folder / f"{name}.json", "study")
    paths = [folder / "records" / f"{key}.json" for key in index["records"].values()]
    return Records(COPIED, paths, index)


def caveat(records: Iterable[Record]) -> str:
    """A sentence on the stages whose revision has risen since the records were made."""
    changed = {
        stage
        for record in records
        for stage in stages_of(record["request"])
        if differences(record["witness"], revisions(stage))
    }
    if not changed:
        return ""
    words = wording.listed(words for stage, words in _STAGES.items() if stage in changed)
    return f"We have changed {words} since these records were made, so a new run may differ."


@cache
def _shipped_weights(profile: str) -> dict[str, Path]:
    paths = shipped_checkpoints(profile).glob("*.safetensors")
    return {digest(read_tensors(path, "checkpoint")[0]): path for path in paths}


def _id_for_any_images(request: Request) -> str:
    return request_id(request | {"images": None} if "images" in request else request)


def _images(request: Request) -> float:
    return request.get("images") or float("inf")  # None is all


def _share_of_images(request: Request, record: Record) -> float:
    if not request.get("images"):
        return 1
    return request["images"] / len(next(iter(record["result"].values()))["correct"])
