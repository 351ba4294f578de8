"""Progress bars and notices, in a terminal, a log file, a notebook or under `reit reproduce`."""

import os
import sys
from functools import lru_cache
from typing import Any

from tqdm import tqdm

# Set in the kernels of `reit reproduce`, which show progress in its terminal after this prefix.
PREFIX_VARIABLE = "REIT_PREFIX"


def is_first_rank() -> bool:
    """Under torchrun only one process prints and writes, even before the ranks have joined."""
    return os.environ.get("RANK", "0") == "0"


def progress_bar(title: str, total: int, unit: str, *, done: int = 0, show: bool = True) -> Any:
    """A tqdm bar that stays silent for short jobs, and writes to a log twice a minute."""
    prefix = os.environ.get(PREFIX_VARIABLE)
    file: Any = sys.stderr if prefix is None else sys.__stderr__
    options: dict[str, Any] = {"mininterval": 30, "maxinterval": 60, "delay": 30}
    if file.isatty():
        options = {"mininterval": 0.5, "delay": 2, "dynamic_ncols": True}
    elif prefix is None and "ipykernel" in sys.modules:
        options = {"mininterval": 0.5, "delay": 2}
    return tqdm(
        desc=f"{prefix or ''}{title}",
        file=file,
        total=total,
        initial=done,
        unit=unit,
        leave=False,
        miniters=0,
        disable=not (show and is_first_rank()),
        **options,
    )


class StagedBar:
    """A bar over stages of estimated length. It corrects its total as each stage runs."""

    def __init__(self, bar: Any) -> None:
        self.bar, self.later = bar, bar.total  # `later` is the work expected after this stage

    def begin(self, expected: float) -> None:
        self.bar.total = round(self.bar.n + self.later)
        self.later = max(self.later - expected, 0)

    def advance(self, work: int) -> None:
        self.bar.total = max(self.bar.total, round(self.bar.n + work + self.later))
        self.bar.update(work)


def notice(message: str) -> None:
    """Tell the user something about the run that is not a result."""
    if not is_first_rank():
        return
    if (prefix := os.environ.get(PREFIX_VARIABLE)) is not None:
        _once_in_a_row(prefix + message)
    else:
        in_jupyter = type(sys.stderr).__module__.startswith("ipykernel")  # it shows stderr in red
        tqdm.write(message, file=sys.stdout if in_jupyter else sys.stderr)


@lru_cache(maxsize=1)
def _once_in_a_row(line: str) -> None:
    """Notebooks that share results wait for each other in turn, many times over."""
    say(line, sys.__stderr__)


def say(line: str, file: Any = None) -> None:
    """Print a line over any kernel's bar, in one write, since several kernels print."""
    file = file or sys.stderr
    if is_first_rank():
        erase = "\r\033[K" if file.isatty() else ""
        print(f"{erase}{line}\n", end="", file=file, flush=True)


def duration_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
