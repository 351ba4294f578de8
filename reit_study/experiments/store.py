"""The store: finished and unfinished results, one folder each.

An entry holds a request (the settings), its inputs (the data and the weights) and a witness (the
code, and a probe of the model). It is reused only if all three agree with the present ones. The
user may keep an entry whose witness differs, but never one whose inputs do.
"""

import json
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from reit_core.training.state import PREVIOUS_STATE, STATE
from reit_study.experiments import migrations
from reit_study.experiments.requests import Record, Request, request_id
from reit_study.resources import commit, versions
from reit_support import __version__, ranks
from reit_support.files import DamagedFileError, read_tensors, write_json
from reit_support.identity import Identity, differences
from reit_support.progress import notice
from reit_support.seeds import digest
from reit_support.stopping import OutOfTime, has_passed

RECORD, CHECKPOINT, WORK, BEGUN = "record.json", "model.safetensors", "unfinished", "begun.json"
KEPT_KINDS = {None: (), "training": ("train",), "all": ("train", "attack", "measure")}


@dataclass
class Store:
    root: Path
    hardware: Callable[[], str]  # asked only when something is computed
    fresh_since: float | None = None
    keep: str | None = None
    deadline: float | None = None
    # By key, so that a search reads each entry once.
    _request_ids: dict[str, str] = field(default_factory=dict)

    def folder(self, key: str) -> Path:
        return self.root / key

    def entries(self, request: Request) -> list[Record]:
        """The finished and unfinished entries of a request, the newest first."""
        for folder in self.root.glob(f"{request['kind']}-*"):
            if folder.name not in self._request_ids and (entry := self._entry(folder.name)):
                self._request_ids[folder.name] = request_id(entry["request"])
        wanted = request_id(request)
        keys = [key for key, found in self._request_ids.items() if found == wanted]
        entries = [entry for entry in map(self._entry, keys) if entry]
        return sorted(entries, key=lambda entry: -self.folder(entry["key"]).stat().st_mtime)

    def has_finished(self, request: Request) -> bool:
        return any("result" in entry for entry in self.entries(request))

    def find(
        self, request: Request, inputs: Identity, witness: Identity
    ) -> tuple[Record, str] | None:
        """The finished record, and whether it was "reused" or "kept"."""
        asked = _asked(request, inputs, witness)
        entry = ranks.on_first_rank(lambda: self._best(self.entries(request), asked))
        if entry is None or "result" not in entry:
            return None
        with ranks.holding(self.folder(entry["key"])):
            record = ranks.on_first_rank(lambda: self._reuse(_under(entry["key"], asked)))
        return (record, "kept" if record["kept"] else "reused") if record else None

    def get(
        self, request: Request, inputs: Identity, witness: Identity, compute: Callable[[Path], Any]
    ) -> tuple[Record, str]:
        """The record, and whether it was "computed", "resumed", "reused" or "kept".

        `compute` gets the entry's folder, and saves whatever lets it resume in the subfolder WORK.
        """
        asked = _asked(request, inputs, witness)
        key = ranks.on_first_rank(lambda: self._choose(asked))
        asked = _under(key, asked)
        with ranks.holding(self.folder(key)):
            if record := ranks.on_first_rank(lambda: self._reuse(asked)):
                return record, "kept" if record["kept"] else "reused"
            saved, kept = ranks.on_first_rank(lambda: self._begin(asked))
            resumed, start = bool(saved), time.monotonic() - sum(saved)
            result = compute(self.folder(key))
            record = asked | {
                "release": __version__,
                "commit": commit(),
                "versions": versions(),
                "hardware": self.hardware(),
                "processes": ranks.world_size(),
                "date": datetime.now(UTC).date().isoformat(),
                "seconds": round(time.monotonic() - start, 2),
                "resumed": resumed,
                "kept": kept,
                "result": result,
            }
            ranks.on_first_rank(lambda: self._finish(record))
        if ranks.any_rank(has_passed(self.deadline))[0]:
            raise OutOfTime
        return record, "resumed" if resumed else "computed"

    def _choose(self, asked: Record) -> str:
        """The key of the best entry that may serve, or else a new one."""
        request = asked["request"]
        entries = self.entries(request)
        if best := self._best(entries, asked):
            return best["key"]
        if not self.fresh_since:
            if begun := migrations.unfinished_format_1_training(self.root, asked):
                write_json(self.folder(begun["key"]) / BEGUN, "begun result", begun)
                return begun["key"]
            if entries:
                notice(_why_it_is_computed_again(entries, asked))
        variant = digest(asked["inputs"], asked["witness"])[:8]
        return f"{request['kind']}-{request_id(request)}-{variant}"

    def _may_serve(self, entry: Record, asked: Record) -> bool:
        if differences(entry["inputs"], asked["inputs"]):
            return False
        keeps = asked["request"]["kind"] in KEPT_KINDS[self.keep]
        return keeps or not differences(entry["witness"], asked["witness"])

    def _best(self, entries: list[Record], asked: Record) -> Record | None:
        """A finished entry, the one that differs least. Or else the one that has got furthest."""
        usable = [entry for entry in entries if self._may_serve(entry, asked)]
        finished = [entry for entry in usable if "result" in entry]
        if not finished:
            return max(
                usable, key=lambda e: (self._steps(e), -_distance(e, asked)[1]), default=None
            )
        best, *others = sorted(finished, key=lambda entry: _distance(entry, asked))
        rivals = [
            each for each in others if _distance(each, asked) == _distance(best, asked) > (0, 0)
        ]
        if any(each["result"] != best["result"] for each in rivals):
            raise ValueError(
                f"`keep` could mean any of {', '.join(each['key'] for each in (best, *rivals))} in "
                f"{self.root}, which differ alike from your code. Move the others out, or leave "
                "out `keep`."
            )
        return best

    def _steps(self, entry: Record) -> int:
        with suppress(OSError, ValueError):
            state = self.folder(entry["key"]) / WORK / STATE
            return read_tensors(state, "training state")[1]["step"]
        return 0

    def _reuse(self, asked: Record) -> Record | None:
        folder = self.folder(asked["key"])
        for partial in folder.rglob(".*.partial"):  # left by a run that was killed
            partial.unlink()
        record = _read(folder / RECORD, "record")
        if not record or not self._may_serve(record, asked):
            return None
        if (folder / RECORD).stat().st_mtime < (self.fresh_since or 0):
            return None
        if asked["request"]["kind"] == "train":
            try:
                checked_weights(folder / CHECKPOINT, record)
            except (DamagedFileError, FileNotFoundError) as error:
                notice(f"{error} Computing it again.")
                return None
        if (updated := _brought_up_to_date(record, asked)) != record:
            write_json(folder / RECORD, "record", updated)
        return updated

    def _begin(self, asked: Record) -> tuple[list[float], list[str]]:
        """Start or resume an entry. Unfinished work that no longer matches is deleted.

        Returns the seconds of each piece of saved work, and the differences that `keep` accepted.
        """
        folder = self.folder(asked["key"])
        begun = _read(folder / BEGUN, "begun result")
        if (
            not begun
            or not self._may_serve(begun, asked)
            or begun["time"] < (self.fresh_since or 0)
        ):
            shutil.rmtree(folder / WORK, ignore_errors=True)
            begun = asked | {"time": time.time(), "kept": []}
        begun = _brought_up_to_date(begun, asked)
        write_json(folder / BEGUN, "begun result", begun)
        migrations.settle_attack_work(folder / WORK)
        return _saved_seconds(folder / WORK), begun["kept"]

    def _finish(self, record: Record) -> None:
        folder = self.folder(record["key"])
        write_json(folder / RECORD, "record", record)
        shutil.rmtree(folder / WORK, ignore_errors=True)
        (folder / BEGUN).unlink(missing_ok=True)

    def _entry(self, key: str) -> Record | None:
        folder = self.folder(key)
        entry = _read(folder / RECORD, "record") or _read(folder / BEGUN, "begun result")
        return entry and entry | {"key": key}


def _asked(request: Request, inputs: Identity, witness: Identity) -> Record:
    return {"request": request} | json.loads(json.dumps({"inputs": inputs, "witness": witness}))


def _under(key: str, asked: Record) -> Record:
    return asked | {"key": key, "inputs": migrations.without_format_1_inputs(asked["inputs"])}


def _distance(entry: Record, asked: Record) -> tuple[int, ...]:
    return tuple(len(differences(entry[part], asked[part])) for part in ("inputs", "witness"))


def checked_weights(path: Path, record: Record) -> dict[str, Any]:
    """A checkpoint's tensors, if they are the ones that its record describes."""
    weights = read_tensors(path, "checkpoint")[0]
    if digest(weights) != record["result"]["weights"]:
        raise DamagedFileError(f"{path} does not hold the weights that were trained.")
    return weights


def _saved_seconds(work: Path) -> list[float]:
    """What each chunk of an attack took, or all the steps of a training."""
    states = [path for name in (STATE, PREVIOUS_STATE) if (path := work / name).exists()]
    kind, seconds = "training state" if states else "attack state", []
    for path in states or work.rglob("*.safetensors"):
        with suppress(ValueError):  # a damaged file is computed again
            seconds.append(read_tensors(path, kind)[1].get("seconds", 0.0))
    return seconds[:1] if states else seconds


def _read(path: Path, kind: str) -> Record | None:
    try:
        return migrations.read_entry(path, kind)
    except FileNotFoundError:
        return None
    except DamagedFileError as error:
        notice(f"{error} It is set aside, and will be computed again when it is needed.")
        with suppress(FileNotFoundError):  # another run may have been quicker
            path.replace(path.with_suffix(".damaged"))
        return None


def _brought_up_to_date(entry: Record, asked: Record) -> Record:
    """Add what an older entry does not record, and note the differences that `keep` accepted."""
    changed = differences(entry["witness"], asked["witness"])
    return entry | {
        "inputs": asked["inputs"] | migrations.without_format_1_inputs(entry["inputs"]),
        "witness": asked["witness"] | ({} if changed else entry["witness"]),
        "kept": sorted({*entry["kept"], *changed}),
    }


def _why_it_is_computed_again(entries: list[Record], asked: Record) -> str:
    entry = min(entries, key=lambda each: _distance(each, asked))
    request, changed = asked["request"], differences(entry["inputs"], asked["inputs"])
    name = request.get("method") or request.get("attack") or request.get("function")
    noun = {"train": "training", "attack": "attack", "measure": "measurement"}[request["kind"]]
    release = entry.get("release", __version__)  # unfinished work names none
    origin = "" if release == __version__ else f" from release {release}"
    causes = ", ".join(changed or differences(entry["witness"], asked["witness"]))
    line = (
        f"The store has the {noun} {name}{origin}, but it differs in {causes}. Computing it again."
    )
    if changed:
        return line
    word = "training" if request["kind"] == "train" else "all"
    return (
        f"{line} If that cannot matter, stop, and keep it with --keep {word} (in a notebook, "
        f'keep = "{word}").'
    )
