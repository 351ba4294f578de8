"""The parameters that say where and whether to compute. None of them changes a result."""

from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
import pytimeparse
from pydantic import BeforeValidator, ConfigDict

from reit_study.settings.fields import Settings
from reit_study.settings.types import Text
from reit_support.settings import Number, StrictSettings
from reit_support.stopping import deadline_in

# What `reit reproduce` tells a notebook's kernel, through its environment.
STARTED_VARIABLE = "REIT_STARTED"  # when a fresh run began
NOTEBOOK_VARIABLE = "REIT_NOTEBOOK"  # the notebook's name


def _seconds(typed: Any) -> float:
    seconds = pytimeparse.parse(str(typed))
    if seconds is None or str(typed).count(":") == 1:  # 1:30 could be hours or minutes
        raise ValueError("give a time with its unit, such as 90s, 25m, 1h30m or 1:30:00")
    return seconds


def _kept(typed: Any) -> Any:
    return {"true": "all", "false": None}.get(str(typed).lower(), typed)


class Run(StrictSettings):
    model_config = ConfigDict(use_attribute_docstrings=True)

    out: Text | None = None
    """The folder to write into. A run that computes defaults to `runs/PROFILE`."""
    records: Text | None = None
    """A copy of a run's `results/` folder, to plot without computing anything."""
    recompute: bool = False
    """Lets a notebook in Jupyter compute what is neither shipped nor stored."""
    fresh: bool = False
    """Computes everything anew, whatever is shipped or stored."""
    keep: Annotated[Literal["training", "all"] | None, BeforeValidator(_kept)] = None
    """Uses stored `training`, or `all` results, although their code has changed."""
    time_limit: Annotated[Number, BeforeValidator(_seconds)] | None = None
    """Saves and stops after this time, such as `90s`, `25m`, `1h30m` or `1:30:00`."""
    deadline: float | None = None
    """The time to stop, as `time.time()`. `reit reproduce` sets it from `time_limit`."""
    dry_run: bool = False
    """Times a few steps of each stage, and estimates the whole run."""

    def ends(self) -> float | None:
        """The deadline of a run that starts now."""
        return self.deadline or deadline_in(self.time_limit)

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
    """Count the cores that this process may use, which a container or a cluster may limit."""
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return cores or 1


def results_folder(typed: str) -> Path:
    """Find a run's `results` folder, given its own path or that of the run."""
    folder = Path(typed).expanduser()
    for candidate in (folder / "results", folder):
        if (candidate / "records").is_dir():
            return candidate
    raise FileNotFoundError(f"{typed} is not a run's results folder: it has no records/ in it.")
