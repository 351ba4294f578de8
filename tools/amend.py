"""Add the records that a notebook needs and the shipped study lacks, without training any again.

python tools/amend.py audit --data DIR --redo "adaptive (worst case)"

Attacks and measurements run on the shipped checkpoints. Commit first, as a record names its
commit. An interrupted run goes on where it stopped. Afterwards: make redraw.
"""

import argparse
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import matplotlib
from ship import drop_unused_records

from reit_core.runtime.files import read_json, read_tensors
from reit_core.runtime.progress import notice
from reit_core.runtime.seeds import digest
from reit_study.experiments.requests import Request, request_id
from reit_study.experiments.shipped import ShippedStudy
from reit_study.experiments.store import Record
from reit_study.experiments.study import Study
from reit_study.resources import PAPER_NOTEBOOKS, SHIPPED_CHECKPOINTS, SHIPPED_RESULTS
from reit_study.settings.profiles import NOTEBOOKS, profile_settings


class AmendedStudy(ShippedStudy):
    """Serves any shipped record whose label holds none of `redo`, and computes the rest."""

    def __init__(self, name: str, data: str | None, out: Path, redo: list[str]) -> None:
        index = read_json(SHIPPED_RESULTS / f"{name}.json", "study")
        super().__init__(name, profile_settings("cpu", data=data), out, index)
        self.redo = redo
        everything = [read_json(path, "record") for path in SHIPPED_RESULTS.glob("records/*.json")]
        self.records = {request_id(r["request"]): r for r in everything} | self.records
        self.checkpoints = {
            digest(read_tensors(path, "checkpoint")[0]): path
            for path in SHIPPED_CHECKPOINTS.glob("*.safetensors")
        }

    def _checkpoint(self, record: Record) -> Path | None:
        if request_id(record["request"]) not in self.records:  # it was trained here
            return Study._checkpoint(self, record)
        return self.checkpoints.get(record["result"]["weights"])

    def _serve(self, label: str, request: Request, get: Callable[[], Any]) -> Record:
        is_shipped = request_id(request) in self.records
        is_redone = request["kind"] != "train" and any(text in label for text in self.redo)
        if is_shipped and not is_redone:
            return super()._serve(label, request, get)
        if request["kind"] != "measure" and self.data.name != "CIFAR-10":
            raise ValueError(f"The shipped study is of CIFAR-10, and this is {self.data.name}.")
        notice(f"Computing {label}.")
        return Study._serve(self, label, request, get)

    def _export(self, folder: Path) -> None:
        Study._export(self, SHIPPED_RESULTS)

    def _index(self) -> dict[str, Any]:
        return super()._index() | {"data": self.index["data"]}


def amend(name: str, data: str | None, out: Path, redo: list[str], keep: bool) -> None:
    matplotlib.use("agg")
    study = AmendedStudy(name, data, out, redo)
    study.keep = "all" if keep else None
    with patch("reit_study.settings.parameters.open_study", return_value=study):
        runpy.run_path(str(PAPER_NOTEBOOKS / f"{name}.py"))
    drop_unused_records(SHIPPED_RESULTS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", choices=NOTEBOOKS)
    parser.add_argument("--data", metavar="DIR", help="a local copy of CIFAR-10")
    parser.add_argument("--out", type=Path, default=Path("runs/amend"), help="for unfinished work")
    parser.add_argument(
        "--redo", nargs="+", default=[], metavar="TEXT", help="replace records with this label"
    )
    parser.add_argument("--keep", action="store_true", help="reuse --out though the code changed")
    arguments = parser.parse_args()
    amend(arguments.notebook, arguments.data, arguments.out, arguments.redo, arguments.keep)
