"""The commands and their flags. Nothing here imports torch, so help and mistakes show at once."""

import argparse
from typing import Any, NoReturn

from reit_study.settings.fields import METHOD_LABELS, Settings
from reit_study.settings.profiles import ALL_NOTEBOOKS, PROFILES
from reit_support import __version__
from reit_support.settings import Natural, read_value

EXAMPLES = """examples:
  reit reproduce                                 every notebook, on bundled digits, in minutes
  reit reproduce --profile deit                  plot our results on the paper's DeiT-T
  reit reproduce table_s1 --profile cpu --fresh  compute them on CIFAR-10, on a laptop
  reit reproduce table_s1 --profile paper --dry-run
  reit reproduce table_s1 --profile paper --time-limit 25m      and again, until it ends
  reit reproduce table_s1 --set methods=vanilla,reit,mine.py:idea
  reit train --method reit --data photos/ --set epochs=5 eps=4/255
  reit evaluate runs/quick/reit/model.safetensors --attack square adaptive --images 100
  reit audit mine.py:defended --baseline mine.py:plain --data photos/
  reit check                                     try the GPU before a long run
"""
_MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def natural(text: str) -> int:
    return read_value("the number", text, Natural)


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        "reit",
        description="Reproduce and audit ReiT.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose, add_arguments in (
        ("reproduce", "run notebooks; write tables, figures and index.html", _reproduce),
        ("train", "train one model and print the path of its checkpoint", _train),
        ("evaluate", "attack a checkpoint, by default at its training eps", _evaluate),
        ("audit", "find out whether a defence helps; write the answer as a page", _audit),
        ("fetch", "download data and weights, so that a run needs no network", _fetch),
        ("notebooks", "copy the tutorials and the paper's notebooks into a folder", _notebooks),
        ("check", "check the GPU's fast paths, and estimate Table S1's time", _device),
    ):
        add_arguments(commands.add_parser(name, help=purpose, description=purpose))
    return top


def _reproduce(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "notebooks",
        nargs="*",
        metavar="NOTEBOOK",
        help=f"{', '.join(ALL_NOTEBOOKS)}, or the path of your own (the profile's usual ones)",
    )
    _settings(command, "quick")
    _store(command)
    command.add_argument(
        "--dry-run", action="store_true", help="time a few steps and print the expected total"
    )
    command.add_argument(
        "--jobs",
        type=natural,
        metavar="N",
        help="notebooks to run at once (1; on the digits, up to 3)",
    )
    command.add_argument(
        "--records", metavar="DIR", help="plot a run's copied results/ folder; compute nothing"
    )


def _train(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--method", required=True, help=f"{', '.join(METHOD_LABELS)}, or FILE.py:FUNCTION"
    )
    _settings(command, "quick")
    _store(command)


def _evaluate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("checkpoint", help="a model.safetensors, or a shipped model such as cpu/reit")
    add("--attack", metavar="NAME", help="such as pgd, square or adaptive (clean eot_pgd)", **_MANY)
    add("--images", metavar="N", help="use the first N test images")
    add("--eps", metavar="E", help="the radius, such as 8/255")
    add("--queries", metavar="N", help="of each black-box attack, for an image (5000)")
    add("--steps", metavar="N", help="of each APGD in the adaptive white-box attack (100)")
    add("--out", metavar="DIR", default="runs", help="where unfinished attacks are kept (runs)")
    add("--json", action="store_true", help="print JSON, with the outcome of each image")
    _attacking(command)


def _audit(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="the defended model: a checkpoint, or FILE.py:MODEL")
    add("--baseline", metavar="MODEL", help="the model without the defence, given the same way")
    add("--stand-in", metavar="MODEL", help="a differentiable model for the backward pass (BPDA)")
    add("--label-only", action="store_true", help="add an attacker who sees only the labels")
    add("--attack", metavar="NAME", help="further attacks, such as autoattack", **_MANY)
    add(
        "--abstain",
        metavar="OUTPUT",
        help="the output that abstains (-1 is the last), or tie",
    )
    add("--fresh", action="store_true", help="ignore the saved work of an earlier audit")
    add("--keep-images", action="store_true", help="write the attacked images to audit.npz")
    add("--images", metavar="N", default=100, help="use the first N test images (100)")
    add("--eps", metavar="E", help="the radius (the checkpoint's, or 8/255)")
    add("--queries", metavar="N", help="of each query attack, for an image (1000)")
    add("--steps", metavar="N", help="of each gradient attack (40)")
    add("--out", metavar="DIR", default="runs/audit", help="for the page and the work (runs/audit)")
    _attacking(command)


def _attacking(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--norm", help="Linf or L2 (Linf)")
    add("--seed", metavar="S", type=natural, default=0, help="of the attacks and the noise (0)")
    add("--image-size", metavar="PX", help="such as 32 or 24x32 (a checkpoint's, or the files')")
    add("--batch-size", metavar="N", help="images in each pass")
    _data(command)
    _device(command)
    _time_limit(command)


def _fetch(command: argparse.ArgumentParser) -> None:
    _settings(command, "paper")
    command.add_argument(
        "--all-backbones", action="store_true", help="also those of the backbones notebook"
    )


def _notebooks(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "folder", nargs="?", default="reit-notebooks", metavar="DIR", help="(reit-notebooks)"
    )


def _settings(command: argparse.ArgumentParser, profile: str) -> None:
    command.epilog = f"settings: {', '.join(Settings.model_fields)}"
    command.add_argument("--profile", default=profile, help=f"{', '.join(PROFILES)} ({profile})")
    command.add_argument("--set", metavar="KEY=VALUE", help="change settings", **_MANY)
    _data(command)


def _data(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--data", metavar="DIR", help="class folders, Parquet, .npz/.npy or CIFAR files")
    add("--splits", nargs="+", metavar="SPLIT=DIR", help="such as train=day1 test=day2")
    add("--classes", nargs="+", metavar="NAME", help="the classes' names, in their order")


def _store(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", metavar="DIR", help="where to write (runs/PROFILE)")
    command.add_argument("--fresh", action="store_true", help="ignore shipped and stored results")
    command.add_argument(
        "--keep",
        choices=("training", "all"),
        help="use stored training, or all stored results, although the code has changed",
    )
    _time_limit(command)


def _time_limit(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--time-limit", metavar="TIME", help="such as 25m; then save, and stop with status 75"
    )


def _device(command: argparse.ArgumentParser) -> None:
    command.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
