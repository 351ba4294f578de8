"""From a notebook's parameters to its study."""

import os
import time
from pathlib import Path
from typing import Any

from reit_core.method.backbones import timm_name
from reit_core.runtime.settings import StrictSettings, unknown
from reit_study.command.runner import STARTED_VARIABLE
from reit_study.experiments.dry_run import DryRun
from reit_study.experiments.shipped import ShippedStudy
from reit_study.experiments.study import Study
from reit_study.settings.profiles import Settings, Text, profile_settings


class _Run(StrictSettings):
    """The parameters that say where and whether to compute, and are not settings."""

    out: Text | None = None
    recompute: bool = False
    fresh: bool = False
    dry_run: bool = False


def open_study(name: str, namespace: dict[str, Any]) -> Study:
    """The study that a notebook's variables ask for. Call it right after the parameters.

    papermill only warns about a misspelt parameter, so any plain variable that is not one is
    refused here. A parameter left at None keeps the profile's value.
    """
    known = [*Settings.model_fields, *_Run.model_fields]
    plain = (str, int, float, list, tuple, dict, Path)
    given: dict[str, Any] = {
        key: value
        for key, value in namespace.items()
        if isinstance(value, plain) and not key.startswith("_") and key not in ("In", "Out")
    }
    # On a second "Run All" the notebook's own variables are there too.
    for key in () if "study" in namespace else given:
        if key not in known:
            raise ValueError(unknown("parameter", key, known))
    run = _Run.read({key: given[key] for key in _Run.model_fields if key in given})
    settings = profile_settings(
        **{key: given[key] for key in Settings.model_fields if key in given}
    )
    for backbone in (settings.backbone, *settings.backbones, *settings.timed_backbones):
        timm_name(backbone)  # a misspelt one stops the first notebook, not the one that uses it
    out = None if run.out is None else Path(run.out).expanduser()
    computes = run.recompute or run.fresh or run.dry_run
    if not computes and (shipped := ShippedStudy.matching(name, settings, out)):
        shipped.report.note(
            "Redrawn from the shipped records: nothing was trained or attacked here. "
            "Set recompute = True, or change any setting, to compute."
        )
        return shipped
    # `reit reproduce --fresh` ignores what is older than the command, so its notebooks still share.
    since = float(os.environ.get(STARTED_VARIABLE, time.time())) if run.fresh else None
    kind = DryRun if run.dry_run else Study
    study = kind(name, settings, out or Path("runs", settings.profile), since)
    study.device  # noqa: B018  (a missing GPU stops the run here)
    return study
