"""The parameters that say where and whether to compute. None of them changes a result."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
from pydantic import BeforeValidator

from reit_core.runtime.settings import StrictSettings
from reit_study.settings.fields import Settings, Text

# `reit reproduce` tells its kernels when a fresh run began, and what it calls the notebook.
STARTED_VARIABLE, NOTEBOOK_VARIABLE = "REIT_STARTED", "REIT_NOTEBOOK"
_NUMBER = r"(\d+(?:\.\d+)?)"
_DURATIONS = (
    rf"(?:{_NUMBER}h(?:ours?|rs?)?)?(?:{_NUMBER}m(?:in(?:ute)?s?)?)?(?:{_NUMBER}s(?:ec(?:ond)?s?)?)?",
    r"(\d+):(\d\d):(\d\d)",
)


def _seconds(typed: Any) -> float:
    text = str(typed).lower().replace(" ", "")
    for pattern in _DURATIONS:
        if text and (match := re.fullmatch(pattern, text)):
            hours, minutes, seconds = map(float, match.groups("0"))
            return 3600 * hours + 60 * minutes + seconds
    raise ValueError("give a time with its unit, such as 90s, 25m, 1h30m or 1:30:00")


def _kept(typed: Any) -> Any:
    return {"true": "all", "false": None}.get(str(typed).lower(), typed)


class Run(StrictSettings):
    out: Text | None = None
    records: Text | None = None
    recompute: bool = False
    fresh: bool = False
    keep: Annotated[Literal["training", "all"] | None, BeforeValidator(_kept)] = None
    time_limit: Annotated[float, BeforeValidator(_seconds)] | None = None
    dry_run: bool = False

    def folder(self, settings: Settings) -> Path:
        """Where a run that computes writes."""
        folder = Path(self.out).expanduser() if self.out else Path("runs", settings.profile)
        if settings.data is not None:
            data = Path(settings.data).expanduser().resolve()
            if folder.resolve().is_relative_to(data):
                raise ValueError(
                    f"The results would go into {folder}, inside the data folder {settings.data}. "
                    "Choose another place with --out (in a notebook, out = ...)."
                )
        return folder


def usable_cores() -> int:
    """Those that this process may run on, which in a container or a cluster's job are few."""
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return cores or 1


def results_folder(typed: str) -> Path:
    """The copy of a run's `results`, given by its own path or by that of the run."""
    folder = Path(typed).expanduser()
    for candidate in (folder / "results", folder):
        if (candidate / "records").is_dir():
            return candidate
    raise FileNotFoundError(f"{typed} is not a run's results folder: it has no records/ in it.")
