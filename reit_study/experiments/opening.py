"""`open_study`: from a user's parameters to a study that computes, or one that reads records."""

import os
from pathlib import Path
from typing import Any

from reit_audit.attacks.catalog import resolve_settings
from reit_study.experiments.dry_run import DryRun
from reit_study.experiments.fresh import begin_fresh_run
from reit_study.experiments.shipped import ShippedStudy
from reit_study.experiments.study import Study
from reit_study.report.errors import show_refusals_in_one_line
from reit_study.settings.fields import Settings
from reit_study.settings.profiles import changed_settings, departures, profile_settings
from reit_study.settings.run import NOTEBOOK_VARIABLE, STARTED_VARIABLE, Run, results_folder
from reit_study.settings.variables import PARAMETERS, read_variables, with_command_line
from reit_support.backbones.classifier import timm_name
from reit_support.progress import notice
from reit_support.settings import read_value, unknown


def open_study(name: str, namespace: dict[str, Any] | None = None, **parameters: Any) -> Study:
    """Open the study called `name`, under a profile and any changes to its settings.

    In a script or a loop, give keywords: `open_study("mine", profile="quick", std=0.3)`. In a
    notebook, give `globals()`, and the variables that are named as settings are read. Keywords go
    on top of those. A parameter left at `...` keeps the profile's value.
    """
    show_refusals_in_one_line()
    for key in parameters:
        if key not in PARAMETERS:
            raise ValueError(unknown("parameter", key, PARAMETERS))
    given = read_variables(namespace or {}) | parameters
    given = with_command_line({k: v for k, v in given.items() if not _is_blank(k, v)})
    run = Run.read({key: given.pop(key) for key in Run.model_fields if key in given})
    name = os.environ.get(NOTEBOOK_VARIABLE, name)  # `reit reproduce` names the pages
    out = None if run.out is None else Path(run.out).expanduser()

    study: Study
    if run.records is not None:
        study = _from_copied_records(name, run.records, given, out)
    else:
        settings = profile_settings(**given)
        _check_names(settings)
        computes = run.recompute or run.fresh or run.dry_run
        shipped = None if computes else ShippedStudy.matching(name, settings, out)
        if not shipped and not computes:
            _warn_of_a_long_run(name, settings)
        study = shipped or _computing(name, settings, run)
    if isinstance(study, ShippedStudy):
        study.report.note(_origin(study))
    study.report.settings(study.settings.profile, departures(study.settings))
    return study


def _is_blank(key: str, value: Any) -> bool:
    """`...` keeps the profile's value, and so does None for a setting that cannot be none."""
    if value is None:
        try:
            read_value(key, None, PARAMETERS[key].rebuild_annotation())
        except ValueError:
            return True
    return value is ...


def _check_names(settings: Settings) -> None:
    """A misspelt name should stop the first notebook of a run, and not the one that uses it."""
    for backbone in (settings.backbone, *settings.backbones, *settings.timed_backbones):
        timm_name(backbone)
    resolve_settings(list(settings.backbone_attacks), {})


def _warn_of_a_long_run(name: str, settings: Settings) -> None:
    """Changing one setting turns a few seconds of plotting into the whole experiment."""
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
    if run.fresh and STARTED_VARIABLE in os.environ:  # the command's notebooks share results
        since = float(os.environ[STARTED_VARIABLE])
    elif run.fresh and not run.dry_run:
        since = begin_fresh_run(out, name)
    study = (DryRun if run.dry_run else Study)(name, settings, out, since, run.keep, run.ends())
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
                f"only be plotted as they are. Leave out `{key}`, or `records`."
            )
    return study


def _origin(study: ShippedStudy) -> str:
    text = f"Plotted from the {study.origin} records: nothing was trained or attacked here."
    if study.origin == "shipped":
        text += " To compute, set recompute = True or change any setting."
        if study.data_name is not None:
            text += f" That downloads {study.data_name} and starts a long run."
    return f"{text} {study.caveat()}".strip()
