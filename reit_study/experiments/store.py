"""Finished results, each in a folder named after everything that decided it."""

import shutil
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from reit_core import __version__
from reit_core.runtime import ranks
from reit_core.runtime.files import DamagedFileError, read_json, read_tensors, write_json
from reit_core.runtime.progress import notice
from reit_core.runtime.seeds import digest
from reit_study.resources import code_of, commit, versions

RECORD, CHECKPOINT, WORK = "record.json", "model.safetensors", "unfinished"

# The code that computes each kind of result. Editing it gives new keys.
_COMMON = (
    "method/*.py",
    "runtime/seeds.py",
    "runtime/devices.py",
    "../reit_study/experiments/models.py",
)
CODE = {
    "train": (*_COMMON, "data/*.py", "training/*.py"),
    "attack": (*_COMMON, "evaluation/*.py"),
    "measure": (
        *_COMMON,
        "data/*.py",
        "training/*.py",
        "evaluation/*.py",
        "../reit_study/experiments/speed.py",
    ),
}
Record = dict[str, Any]


class Store:
    def __init__(self, root: Path, hardware: str, fresh_since: float | None = None) -> None:
        self.root, self.hardware, self.fresh_since = root, hardware, fresh_since

    def folder(self, key: str) -> Path:
        return self.root / key

    def get(
        self, request: dict[str, Any], inputs: dict[str, Any], compute: Callable[[Path], Any]
    ) -> tuple[Record, str]:
        """The record, and whether it was "computed", "resumed" or "reused".

        `request` holds settings, and `inputs` the digests of data and weights. `compute` gets the
        entry's folder, and keeps whatever lets it resume in the subfolder WORK.
        """
        inputs = inputs | {"code": digest(code_of(*CODE[request["kind"]]))}
        key = f"{request['kind']}-{digest(request, inputs, versions())}"
        folder = self.folder(key)
        with ranks.holding(folder):
            record, begun = ranks.on_first_rank(lambda: self._look(folder))
            if record is not None:
                return record, "reused"
            start = time.monotonic()
            result = compute(folder)
            record = {
                "key": key,
                "request": request,
                "inputs": inputs,
                "release": __version__,
                "commit": commit(),
                "versions": versions(),
                "hardware": self.hardware,
                "processes": ranks.world_size(),
                "date": datetime.now(UTC).date().isoformat(),
                "seconds": round(time.monotonic() - start, 2),
                "resumed": begun,
                "result": result,
            }
            ranks.on_first_rank(lambda: self._finish(folder, record))
        return record, "resumed" if begun else "computed"

    def _look(self, folder: Path) -> tuple[Record | None, bool]:
        """The entry's record if it is whole, and whether there is work to resume."""
        path = folder / RECORD
        for partial in folder.rglob(".*.partial"):  # left by a run that was killed
            partial.unlink()
        if self.fresh_since and not (path.exists() and path.stat().st_mtime >= self.fresh_since):
            shutil.rmtree(folder / WORK, ignore_errors=True)
            return None, False
        if path.exists():
            try:
                record = read_json(path, "record")
                if record["request"]["kind"] == "train":
                    read_tensors(folder / CHECKPOINT, "checkpoint")
                return record, False
            except (DamagedFileError, FileNotFoundError) as error:
                notice(f"{error} Computing it again.")
        return None, any((folder / WORK).rglob("*.safetensors"))

    def _finish(self, folder: Path, record: Record) -> None:
        write_json(folder / RECORD, "record", record)
        shutil.rmtree(folder / WORK, ignore_errors=True)
