"""The `reit` command. Arguments are checked before torch is imported, so mistakes show at once."""

import argparse
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Any, NoReturn

from reit_core import __version__
from reit_core.evaluation.catalog import ATTACKS, resolve_settings
from reit_core.runtime.settings import unknown
from reit_study.settings.profiles import NOTEBOOKS, PROFILES, Settings, profile_settings

EXAMPLES = """examples:
  reit reproduce                                 every notebook, on bundled digits, in minutes
  reit reproduce table_s1 --profile cpu          CIFAR-10 on a laptop
  reit reproduce table_s1 --profile paper --dry-run
  reit train --method reit --data photos/ --set epochs=5 eps=4/255
  reit evaluate runs/quick/reit/model.safetensors --attack square adaptive --images 100
  reit check                                     try the GPU before a long run
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    raw: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = _Parser("reit", description="Reproduce and audit ReiT.", epilog=EXAMPLES, **raw)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    def command(name: str, purpose: str, takes_settings: bool) -> Any:
        keys = f"settings: {', '.join(Settings.model_fields)}" if takes_settings else None
        sub = commands.add_parser(name, help=purpose, description=purpose, epilog=keys)
        if takes_settings:
            default = "paper" if name == "fetch" else "quick"
            sub.add_argument(
                "--profile", default=default, help=f"{', '.join(PROFILES)} ({default})"
            )
            sub.add_argument("--set", metavar="KEY=VALUE", help="change settings", **many)
        else:
            sub.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
        if name != "check":
            sub.add_argument("--data", metavar="DIR", help="class folders, Parquet or CIFAR files")
        if name in ("reproduce", "train"):
            sub.add_argument("--out", metavar="DIR", help="where to write (runs/PROFILE)")
            sub.add_argument("--fresh", action="store_true", help="ignore stored results")
        return sub.add_argument

    add = command("reproduce", "run paper notebooks; write tables, figures and index.html", True)
    add("notebooks", nargs="*", metavar="NOTEBOOK", help=f"{', '.join(NOTEBOOKS)} (all)")
    add("--dry-run", action="store_true", help="time a few steps and print the expected total")

    add = command("train", "train one model and print the path of its checkpoint", True)
    add("--method", required=True, choices=("vanilla", "reit"))

    add = command("evaluate", "attack a checkpoint, by default as it was trained", False)
    add("checkpoint")
    add("--attack", metavar="NAME", help=f"{', '.join(ATTACKS)} (clean eot_pgd)", **many)
    add("--images", metavar="N", help="use the first N test images")
    add("--eps", metavar="E", help="the L-infinity radius, such as 8/255")
    add("--seed", metavar="S", type=int, default=0)
    add("--batch-size", metavar="N")
    add("--out", metavar="DIR", default="runs", help="where unfinished attacks are kept (runs)")
    add("--json", action="store_true", help="print JSON, with the outcome of each image")

    add = command("fetch", "download data and weights, so that a run needs no network", True)
    add("--all-backbones", action="store_true", help="also those of the backbones notebook")

    command("check", "test this machine's device against the CPU, in two minutes", False)
    return parser


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    values = {}
    for item in args.set:
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE with no spaces, not {item!r}.")
        values[key.replace("-", "_")] = value
    values = {"profile": args.profile} | values | ({"data": args.data} if args.data else {})
    if "data" in values and not Path(values["data"]).expanduser().is_dir():
        raise ValueError(f"There is no data folder {values['data']}.")
    return values


def _run(args: argparse.Namespace) -> int:
    if args.command == "check":
        from reit_study.command.check import check

        return 0 if check(args.device) else 1
    if args.command == "evaluate":
        args.attack = args.attack or ["clean", "eot_pgd"]
        resolve_settings(args.attack, {})
        from reit_study.command.evaluate import evaluate_command

        evaluate_command(args)
        return 0
    overrides = _overrides(args)
    settings = profile_settings(**overrides)
    if args.command == "fetch":
        from reit_study.command.fetch import fetch_command

        fetch_command(settings, args.all_backbones)
        return 0
    out = Path(args.out).expanduser() if args.out else Path("runs", settings.profile)
    if args.command == "train":
        from reit_study.command.train import train_command

        # By default the methods share a store with the notebooks, and must not share a file.
        to = out / ("" if args.out else args.method) / "model.safetensors"
        train_command(args.method, settings, out, args.fresh, to)
        return 0
    for name in args.notebooks:
        if name not in NOTEBOOKS:
            raise ValueError(unknown("notebook", name, NOTEBOOKS))
    from reit_study.command.runner import dry_run, reproduce

    names = args.notebooks or list(NOTEBOOKS)
    parameters = overrides | {"recompute": True, "fresh": args.fresh}
    if args.dry_run:
        dry_run(names, parameters)
    else:
        reproduce(names, parameters, out)
    return 0


def main(arguments: list[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    for stream in (sys.stdout, sys.stderr):  # a Windows pipe cannot encode every name
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        return _run(args)
    except KeyboardInterrupt as stop:
        print(
            f"reit: {str(stop) or 'Stopped. Run the same command again to resume.'}",
            file=sys.stderr,
        )
        if getattr(args, "fresh", False):
            print("Leave out --fresh then, or it starts from nothing.", file=sys.stderr)
        return 130
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        if os.environ.get("REIT_TRACEBACK"):
            raise
        print(f"reit: {error}", file=sys.stderr)
        return 1
