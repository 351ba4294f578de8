"""Redrawing a notebook from the records that ship with the project."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from reit_core.runtime.files import read_json
from reit_core.runtime.seeds import digest
from reit_study.experiments.store import Record
from reit_study.experiments.study import Request, Study
from reit_study.resources import SHIPPED_RESULTS
from reit_study.settings.profiles import Settings


class ShippedStudy(Study):
    """Serves shipped records only. It reads no data set and computes nothing."""

    def __init__(self, name: str, settings: Settings, out: Path | None, index: dict[str, Any]):
        super().__init__(name, settings, out)
        self.index = index

    @classmethod
    def matching(cls, name: str, settings: Settings, out: Path | None) -> "ShippedStudy | None":
        """The shipped study, if every one of its settings is the one asked for."""
        path = SHIPPED_RESULTS / f"{name}.json"
        if not path.exists():
            return None
        index = read_json(path, "study")
        matches = Settings.read(index["settings"]) == settings
        return cls(name, settings, out, index) if matches else None

    @property
    def data_name(self) -> str:
        return self.index["data"]

    def require_backbones(self, *backbones: str) -> None:
        pass

    def _checkpoint(self, record: Record) -> None:
        return None

    def _export(self, folder: Path) -> None:
        pass  # results/ holds only what was computed there

    def _serve(self, label: str, request: Request, get: Callable[[], Any]) -> Record:
        key = self.index["records"].get(digest(request))
        if key is None:
            raise ValueError(
                "No shipped record answers this request, so the notebook has been changed. "
                "Set recompute = True in its first cell."
            )
        record = read_json(SHIPPED_RESULTS / "records" / f"{key}.json", "record")
        return super()._serve(label, request, lambda: (record, "shipped"))
