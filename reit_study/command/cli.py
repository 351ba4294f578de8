"""The `reit` command. Arguments are checked before torch is imported, so mistakes show at once."""

import io
import os
import signal
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from reit_study.command import collect_rarely
from reit_study.command.arguments import parser
from reit_study.resources import notebook_file, shipped_results
from reit_study.settings.fields import Settings, method_name
from reit_study.settings.profiles import ALL_NOTEBOOKS, NOTEBOOKS, profile_settings
from reit_study.settings.run import Run, results_folder, usable_cores
from reit_support.settings import python_value
from reit_support.stopping import OutOfTime

FAILED, OUT_OF_TIME, INTERRUPTED = 1, 75, 130  # 75 is the usual status for "try again"
MOST_JOBS = 3  # by default; each kernel takes over a gigabyte


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:  # the process is ours
        collect_rarely()
    args = parser().parse_args(arguments)
    if getattr(args, "splits", None):
        args.splits = ",".join(args.splits)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a Windows pipe cannot encode every name
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        args.deadline = _run_of(args).ends()  # counted from now, before the slow imports
        return _COMMANDS[args.command](args) or 0
    except KeyboardInterrupt as stop:
        message = str(stop) or "Stopped. Run the same command again to resume."
        print(f"reit: {message}", file=sys.stderr)
        return OUT_OF_TIME if isinstance(stop, OutOfTime) else INTERRUPTED
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        if os.environ.get("REIT_TRACEBACK"):
            raise
        print(f"reit: {error}", file=sys.stderr)
        return FAILED


def _reproduce(args: Namespace) -> None:
    run, overrides = _run_of(args), _overrides(args)
    settings = profile_settings(**overrides)
    out, jobs = run.folder(settings), _jobs(args.jobs, settings)
    for name in args.notebooks:
        notebook_file(name)
    from reit_study.command.runner import dry_run, reproduce

    if run.records is not None:
        if run.fresh or run.dry_run or run.recompute:
            raise ValueError("--records computes nothing: leave out fresh, dry-run and recompute.")
        folder = results_folder(run.records)
        names = args.notebooks or [n for n in ALL_NOTEBOOKS if (folder / f"{n}.json").exists()]
        if not names:
            raise ValueError(f"{folder} is of your own notebook. Give that notebook's path too.")
        out = out if run.out else Path("runs", "drawn")
        reproduce(names, overrides | {"records": str(folder)}, out, jobs)
        return
    names = args.notebooks or _usual_notebooks(settings)
    parameters = overrides | {"fresh": run.fresh}
    if run.keep is not None:
        parameters["keep"] = run.keep
    if args.deadline is not None:
        parameters["deadline"] = args.deadline
    if run.dry_run:
        dry_run(names, parameters)
    else:
        reproduce(names, parameters, out, jobs)


def _usual_notebooks(settings: Settings) -> list[str]:
    """Of a profile that ships records, only the notebooks that have them."""
    usual = [*NOTEBOOKS, "pretrained"] if "reit_calibrated" in settings.methods else [*NOTEBOOKS]
    folder = shipped_results(settings.profile)
    return [name for name in usual if (folder / f"{name}.json").exists()] or usual


def _jobs(given: int | None, settings: Settings) -> int:
    """How many notebooks run at once. The digits' models are too small to use several cores."""
    if given is not None:
        if given < 1:
            raise ValueError(f"--jobs must be 1 or more, not {given}.")
        return given
    is_tiny = settings.dataset == "digits" and settings.backbone == "vit_micro"
    return min(usable_cores(), MOST_JOBS) if is_tiny and "WORLD_SIZE" not in os.environ else 1


def _train(args: Namespace) -> None:
    run, method = _run_of(args), method_name(args.method)
    settings = profile_settings(**_overrides(args))
    if run.records is not None or run.dry_run:
        raise ValueError("`records` and `dry_run` are for notebooks: use `reit reproduce`.")
    out = run.folder(settings)
    # The default folder is shared by all methods, so each gets a subfolder for its checkpoint.
    folder = out if run.out else out / method.rpartition(":")[2]
    from reit_study.command.train import train_command

    train_command(method, settings, out, folder / "model.safetensors", run)


def _evaluate(args: Namespace) -> None:
    from reit_audit.attacks.catalog import resolve_settings
    from reit_study.command.evaluate import evaluate_command

    args.attack = args.attack or ["clean", "eot_pgd"]
    resolve_settings(args.attack, {})
    evaluate_command(args)


def _audit(args: Namespace) -> None:
    from reit_study.command.audit import audit_command

    audit_command(args)


def _fetch(args: Namespace) -> None:
    settings = profile_settings(**_overrides(args))
    from reit_study.experiments.models import data_of
    from reit_support.backbones.classifier import timm_name
    from reit_support.backbones.weights import find_weights

    for backbone in settings.backbones if args.all_backbones else [settings.backbone]:
        if settings.weights is not None:
            print(f"{backbone}: {find_weights(timm_name(backbone), settings.weights)}")
    data = data_of(settings)
    sizes = f"{len(data.train):,} training, {len(data.validation):,} validation"
    print(f"{data.name}: {sizes} and {len(data.test):,} test images. No network is needed now.")


def _notebooks(args: Namespace) -> None:
    from reit_study.command.notebooks import copy_notebooks

    copy_notebooks(Path(args.folder).expanduser())


def _check(args: Namespace) -> int:
    from reit_study.command.check import check

    return 0 if check(args.device) else FAILED


_COMMANDS: dict[str, Any] = {
    "reproduce": _reproduce,
    "train": _train,
    "evaluate": _evaluate,
    "audit": _audit,
    "fetch": _fetch,
    "notebooks": _notebooks,
    "check": _check,
}


def _run_of(args: Namespace) -> Run:
    """Where and whether to compute. A flag and its name under --set mean the same."""
    flags = {key: value for key, value in vars(args).items() if value}
    return Run.read({k: v for k, v in (flags | _typed(args)).items() if k in Run.model_fields})


def _typed(args: Namespace) -> dict[str, Any]:
    values = {}
    for item in getattr(args, "set", ()):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE with no spaces, not {item!r}.")
        values[key.replace("-", "_")] = value
    return values


def _overrides(args: Namespace) -> dict[str, Any]:
    values = {"profile": args.profile}
    values |= {key: value for key, value in _typed(args).items() if key not in Run.model_fields}
    for key in ("data", "splits", "classes"):
        if getattr(args, key):
            values[key] = getattr(args, key)
    if (data := python_value(values.get("data"))) and not Path(data).expanduser().exists():
        raise ValueError(f"There is no data folder {data}.")
    return values
