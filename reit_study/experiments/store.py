"""Finished results, each in a folder named after everything that decided it.

A key is KIND-QUESTION-CODE. The question is the request with the digests of its data and weights.
So entries that differ only in the code are siblings, and the user may say that one is to be kept.
"""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from reit_core import __version__
from reit_core.runtime import ranks
from reit_core.runtime.deadline import OutOfTime, out_of_time
from reit_core.runtime.files import (
    DamagedFileError,
    read_json,
    read_tensors,
    write_atomically,
    write_json,
)
from reit_core.runtime.fingerprints import changed_code
from reit_core.runtime.progress import notice
from reit_core.runtime.seeds import digest
from reit_core.training.state import STATE
from reit_study.experiments import released
from reit_study.experiments.requests import Request, request_id
from reit_study.resources import commit, source_digest, versions

RECORD, CHECKPOINT, WORK, BEGUN = "record.json", "model.safetensors", "unfinished", "begun.json"

# The folders of reit_core whose source a record notes, so that a page can say when it has changed.
CODE = {
    "train": ("method", "training"),
    "attack": ("method", "evaluation"),
    "measure": ("method",),
}
KEPT_KINDS = {None: (), "training": ("train",), "all": tuple(CODE)}
RELEASED = "release 0.1.0"
Record = dict[str, Any]


class Store:
    def __init__(
        self, root: Path, hardware: str, fresh_since: float | None = None, keep: str | None = None
    ) -> None:
        self.root, self.hardware, self.fresh_since, self.keep = root, hardware, fresh_since, keep
        self.explained: set[str] = set()

    def folder(self, key: str) -> Path:
        return self.root / key

    def was_asked(self, request: Request, inputs: dict[str, Any]) -> bool:
        """Whether it has an entry for this question, by any code and finished or not."""
        return ranks.on_first_rank(lambda: any(self.root.glob(f"{_question(request, inputs)}-*")))

    def get(
        self,
        request: Request,
        inputs: dict[str, Any],
        compute: Callable[[Path], Any],
        code: dict[str, str] | None = None,
    ) -> tuple[Record, str]:
        """The record, and whether it was "computed", "resumed", "reused" or "kept".

        `request` holds settings, `inputs` the digests of data, weights and the user's own code,
        and `code` a fingerprint's. `compute` gets the entry's folder, and keeps whatever lets it
        resume in the subfolder WORK.
        """
        key = ranks.gather(f"{_question(request, inputs)}-{digest(code)[:8]}")[0]
        entry = {"key": key, "request": request, "inputs": inputs, "code": code or {}}
        folder = self.folder(key)
        with ranks.holding(folder):
            record = ranks.on_first_rank(lambda: self._finished(entry))
            if record is not None:
                return record, "kept" if record.get("kept") else "reused"
            resumed, kept = ranks.on_first_rank(lambda: self._begin(entry))
            source = {part: source_digest(part) for part in CODE[request["kind"]]}
            start = time.monotonic()
            result = compute(folder)
            record = entry | {
                "source": source,
                "release": __version__,
                "commit": commit(),
                "versions": versions(),
                "hardware": self.hardware,
                "processes": ranks.world_size(),
                "date": datetime.now(UTC).date().isoformat(),
                "seconds": round(time.monotonic() - start, 2),
                "resumed": resumed,
                "kept": kept,
                "result": result,
            }
            ranks.on_first_rank(lambda: self._finish(folder, record))
        if ranks.any_rank(out_of_time())[0]:
            raise OutOfTime
        return record, "resumed" if resumed else "computed"

    def _finished(self, entry: Record) -> Record | None:
        """The entry's record, or a sibling's that the user keeps."""
        folder, kind = self.folder(entry["key"]), entry["request"]["kind"]
        for partial in folder.rglob(".*.partial"):  # left by a run that was killed
            partial.unlink()
        path = folder / RECORD
        if self.fresh_since and not (path.exists() and path.stat().st_mtime >= self.fresh_since):
            return None
        if record := _whole_record(folder, entry["request"]):
            return record
        if kind not in KEPT_KINDS[self.keep]:
            return None
        for sibling in self._siblings(entry):
            if record := _whole_record(sibling, entry["request"]):
                if kind == "train":
                    write_atomically(folder / CHECKPOINT, (sibling / CHECKPOINT).read_bytes())
                record |= {"key": entry["key"], "kept": _changes(record, entry)}
                self._finish(folder, record)
                return record
        return None

    def _begin(self, entry: Record) -> tuple[bool, list[str]]:
        """Whether there is work to resume, and what has changed in the code since it was begun."""
        folder = self.folder(entry["key"])
        begun = _read(folder / BEGUN)
        same = begun and request_id(begun["request"]) == request_id(entry["request"])
        if not same or begun["time"] < (self.fresh_since or 0):
            shutil.rmtree(folder / WORK, ignore_errors=True)
            begun = entry | {"time": time.time(), "kept": []}
        siblings = [] if self.fresh_since else self._siblings(entry)
        if siblings and entry["request"]["kind"] not in KEPT_KINDS[self.keep]:
            self._explain(entry, siblings[0])
        elif siblings:
            furthest = max(siblings, key=_steps_done)
            if _steps_done(furthest) > _steps_done(folder):
                shutil.copytree(furthest / WORK, folder / WORK, dirs_exist_ok=True)
                begun["kept"] = _changes(_read(furthest / BEGUN), entry)
        if not self.fresh_since and self._take_over_released_run(entry):
            begun["kept"] = [RELEASED]
        write_json(folder / BEGUN, "begun result", begun)
        return any((folder / WORK).rglob("*.safetensors")), begun["kept"]

    def _take_over_released_run(self, entry: Record) -> bool:
        work = self.folder(entry["key"]) / WORK
        if entry["request"]["kind"] != "train" or work.exists():
            return False
        for old in released.released_entries(self.root, "train"):
            if released.is_unfinished_run_of(old / WORK, entry["request"], entry["inputs"]):
                (old / WORK).rename(work)
                notice(f"Going on with a training that {RELEASED} began.")
                return True
        return False

    def _siblings(self, entry: Record) -> list[Path]:
        """Entries for the same question by other code, the newest first."""
        question = entry["key"].rpartition("-")[0]
        found = [path for path in self.root.glob(f"{question}-*") if path.name != entry["key"]]
        found = [path for path in found if (path / RECORD).exists() or _steps_done(path)]
        for path in released.released_entries(self.root, entry["request"]["kind"]):
            if released.answers(path / RECORD, entry["request"], entry["inputs"]):
                found.append(path)
        return sorted(found, key=lambda path: path.stat().st_mtime, reverse=True)

    def _explain(self, entry: Record, sibling: Path) -> None:
        kind = entry["request"]["kind"]
        if kind in self.explained:
            return
        self.explained.add(kind)
        theirs = _read(sibling / RECORD, "record") or _read(sibling / BEGUN)
        what, word = ("training", "training") if kind == "train" else ("result", "all")
        notice(
            f"The store has this {what} from other code ({', '.join(_changes(theirs, entry))}), "
            "so it is computed again. If the change cannot matter, stop, and keep it with "
            f'--keep {word} (in a notebook, keep = "{word}").'
        )

    def _finish(self, folder: Path, record: Record) -> None:
        write_json(folder / RECORD, "record", record)
        shutil.rmtree(folder / WORK, ignore_errors=True)
        (folder / BEGUN).unlink(missing_ok=True)


def checked_weights(path: Path, record: Record) -> dict[str, Any]:
    """A checkpoint's tensors, if they are the ones that its record describes."""
    weights = read_tensors(path, "checkpoint")[0]
    if digest(weights) != record["result"]["weights"]:
        raise DamagedFileError(f"{path} does not hold the weights that were trained.")
    return weights


def _question(request: Request, inputs: dict[str, Any]) -> str:
    return f"{request['kind']}-{digest(request_id(request), inputs)}"


def _whole_record(folder: Path, request: Request) -> Record | None:
    if not (folder / RECORD).exists():
        return None
    try:
        record = read_json(folder / RECORD, "record")
        if request["kind"] == "train":
            checked_weights(folder / CHECKPOINT, record)
    except (DamagedFileError, FileNotFoundError) as error:
        notice(f"{error} Computing it again.")
        return None
    # Keys leave out defaults, and a default may have changed.
    return record if request_id(record["request"]) == request_id(request) else None


def _changes(theirs: Record, ours: Record) -> list[str]:
    if "code" not in theirs:
        return [RELEASED]
    return changed_code(theirs["code"], ours["code"]) or theirs["kept"]


def _steps_done(folder: Path) -> int:
    with suppress(OSError, ValueError):
        return read_tensors(folder / WORK / STATE, "training state")[1]["step"]
    return 0


def _read(path: Path, kind: str = "begun result") -> Record:
    with suppress(FileNotFoundError, DamagedFileError):
        return read_json(path, kind)
    return {}
