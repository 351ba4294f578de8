"""`open_study`: from a user's parameters to a study, with its records and its leave to compute."""

import os
from pathlib import Path
from typing import Any

from reit_audit.attacks.catalog import resolve_settings
from reit_core.training.settings import EXECUTION
from reit_study.experiments.fresh import begin_fresh_run
from reit_study.experiments.records import copied, shipped_for
from reit_study.experiments.study import Study
from reit_study.report.errors import show_refusals_in_one_line
from reit_study.settings.fields import Settings
from reit_study.settings.profiles import changed_settings, departures, profile_settings
from reit_study.settings.run import NOTEBOOK_VARIABLE, STARTED_VARIABLE, Run, results_folder
from reit_study.settings.variables import PARAMETERS, is_interactive, read_variables
from reit_support.backbones.classifier import timm_name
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
    given = {k: v for k, v in given.items() if not _is_blank(k, v)}
    run = Run.read({key: given.pop(key) for key in Run.model_fields if key in given})
    name = os.environ.get(NOTEBOOK_VARIABLE, name)  # `reit reproduce` names the pages
    study = _on_copied_records(name, run, given) if run.records else _opened(name, run, given)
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


def _opened(name: str, run: Run, given: dict[str, Any]) -> Study:
    settings = profile_settings(**given)
    _check_names(settings)
    records = None if run.fresh or run.dry_run else shipped_for(settings)
    is_changed = bool(departures(settings).keys() - {*EXECUTION, "device"})
    only_plots = records and not (is_changed or run.recompute or run.out)
    out, since = None if only_plots else run.folder(settings), None
    if run.fresh and STARTED_VARIABLE in os.environ:  # the command's notebooks share results
        since = float(os.environ[STARTED_VARIABLE])
    elif run.fresh and not run.dry_run:
        since = begin_fresh_run(run.folder(settings) / "store", name)
    # Outside Jupyter, to give a setting is to ask for its result.
    is_asked = run.recompute or run.fresh or run.dry_run or not is_interactive()
    study = Study(
        name,
        settings,
        out,
        since,
        run.keep,
        run.ends(),
        records=records,
        may_compute=is_asked or settings.profile == "quick",
        dry_run=run.dry_run,
    )
    if records:
        study.report.note(
            "Results that ship with the project are plotted, and not computed again. To compute "
            "everything anew, set fresh = True."
        )
    elif study.may_compute:
        study.device  # noqa: B018  (a missing GPU stops the run here)
    return study


def _on_copied_records(name: str, run: Run, given: dict[str, Any]) -> Study:
    records = copied(name, results_folder(str(run.records)))
    changes = {key: value for key, value in given.items() if key not in ("profile", "data")}
    asked, recorded = changed_settings(records.settings, **changes), records.settings
    for key in changes:
        if getattr(asked, key) != getattr(recorded, key):
            raise ValueError(
                f"The records were made with {key} = {getattr(recorded, key)}, and records can "
                f"only be plotted as they are. Leave out `{key}`, or `records`."
            )
    out = None if run.out is None else Path(run.out).expanduser()
    study = Study(name, recorded, out, records=records, may_compute=False)
    study.report.note("Plotted from the copied records: nothing was trained or attacked here.")
    return study
