"""From a notebook's parameters to its study."""

import os
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from reit_core.method.backbones import timm_name
from reit_core.runtime.deadline import set_time_limit
from reit_core.runtime.progress import notice
from reit_core.runtime.settings import unknown
from reit_study.experiments.dry_run import DryRun
from reit_study.experiments.fresh import begin_fresh_run
from reit_study.experiments.shipped import ShippedStudy
from reit_study.experiments.study import Study
from reit_study.report.errors import show_refusals_in_one_line
from reit_study.settings.cells import read_parameters
from reit_study.settings.profiles import Settings, changed_settings, departures, profile_settings
from reit_study.settings.run import NOTEBOOK_VARIABLE, STARTED_VARIABLE, Run, results_folder

_FIELDS = Settings.model_fields | Run.model_fields


def open_study(name: str, namespace: dict[str, Any]) -> Study:
    """The study that a notebook's parameters ask for. Call it right after their cell.

    papermill only warns about a misspelt parameter, so any plain variable of that cell which is
    not one is refused here. A parameter left at `...` keeps the profile's value.
    """
    show_refusals_in_one_line()
    name = os.environ.get(NOTEBOOK_VARIABLE, name)
    given = read_parameters(namespace, _FIELDS)
    for key in given:
        if key not in _FIELDS:
            raise ValueError(unknown("parameter", key, _FIELDS))
    given = {key: value for key, value in given.items() if value is not None or _may_be_none(key)}
    run = Run.read({key: given.pop(key) for key in Run.model_fields if key in given})
    if NOTEBOOK_VARIABLE not in os.environ:  # or the limit is the command's
        set_time_limit(run.time_limit)
    out = None if run.out is None else Path(run.out).expanduser()

    study: Study
    if run.records is not None:
        study = _from_copied_records(name, run.records, given, out)
    else:
        settings = profile_settings(**given)
        for backbone in (settings.backbone, *settings.backbones, *settings.timed_backbones):
            timm_name(backbone)  # a misspelt one stops the first notebook, not the one that uses it
        computes = run.recompute or run.fresh or run.dry_run
        shipped = None if computes else ShippedStudy.matching(name, settings, out)
        if not shipped and not computes:
            _warn_of_a_long_run(name, settings)
        study = shipped or _computing(name, settings, run)
    if isinstance(study, ShippedStudy):
        study.report.note(_origin(study))
    study.report.settings(study.settings.profile, departures(study.settings))
    return study


def _may_be_none(key: str) -> bool:
    """Where it may not, None keeps the profile's value, as it did in release 0.1.0."""
    return NoneType in get_args(_FIELDS[key].annotation)


def _warn_of_a_long_run(name: str, settings: Settings) -> None:
    """One changed setting turns a redraw of seconds into the whole experiment."""
    shipped = ShippedStudy.of_profile(name, settings.profile)
    if shipped is None or shipped.data_name is None:
        return
    changed = ", ".join(departures(settings))
    is_local = settings.data is not None or settings.dataset == "digits"
    downloads = list(filter(None, [None if is_local else settings.dataset, settings.weights]))
    fetching = f" It downloads {' and '.join(downloads)}, unless cached." if downloads else ""
    minutes = sum(record["seconds"] for record in shipped.records.values()) / 60
    notice(
        f"Warning: with {changed} changed, the shipped records do not apply. This notebook "
        f"computes whatever is not in its store.{fetching} The shipped run took {minutes:,.0f} "
        'minutes. To try a change quickly, interrupt and set profile = "quick".'
    )


def _computing(name: str, settings: Settings, run: Run) -> Study:
    out, since = run.folder(settings), None
    if run.fresh and STARTED_VARIABLE in os.environ:  # so the command's notebooks still share
        since = float(os.environ[STARTED_VARIABLE])
    elif run.fresh and not run.dry_run:
        since = begin_fresh_run(out, name)
    study = (DryRun if run.dry_run else Study)(name, settings, out, since, run.keep)
    study.device  # noqa: B018  (a missing GPU stops the run here)
    return study


def _from_copied_records(name: str, folder: str, given: dict[str, Any], out: Path | None) -> Study:
    study = ShippedStudy.copied(name, results_folder(folder), out)
    changes = {key: value for key, value in given.items() if key not in ("profile", "data")}
    asked, recorded = changed_settings(study.settings, **changes), study.settings
    for key in changes:
        if getattr(asked, key) != getattr(recorded, key):
            raise ValueError(
                f"The records were made with {key} = {getattr(recorded, key)}, and records can "
                f"only be drawn as they are. Leave out `{key}`, or `records`."
            )
    return study


def _origin(study: ShippedStudy) -> str:
    text = f"Redrawn from the {study.origin} records: nothing was trained or attacked here."
    if study.origin == "shipped":
        text += " To compute, set recompute = True or change any setting."
        if study.data_name is not None:
            text += f" That downloads {study.data_name} and starts a long run."
    return f"{text} {study.caveat()}".strip()
