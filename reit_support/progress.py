"""Progress bars and notices, in a terminal, a log file, a notebook or under `reit reproduce`."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from tqdm import tqdm

# Set in the kernels of `reit reproduce`, which show progress in its terminal after this prefix.
PREFIX_VARIABLE = "REIT_PREFIX"
GAUGE_FORMAT = "{l_bar}{bar}| {elapsed}"
_SHOWS_NOTICES = ContextVar("shows notices", default=True)


def _first_rank() -> bool:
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
        disable=not (show and _first_rank()),
        **options,
    )


class Gauge:
    """A bar over stages whose length is only estimated, such as attacks that may stop early.

    It moves with every bit of work, ever more slowly once the estimate is nearly used up, and
    reaches the end of a stage only when that stage is over. The time left follows the pace of the
    work, since the bar crawls through a long stage and jumps over a stored one.
    """

    def __init__(self, bar: Any) -> None:
        self.bar = bar
        bar.bar_format = GAUGE_FORMAT
        self.start = self.expected = self.done = self.done_in_all = 0.0
        self.began = time.monotonic()

    def begin(self, expected: float) -> None:
        """End the present stage, and begin one that should take `expected` units of work."""
        self.start, self.expected, self.done = self.start + self.expected, expected, 0
        self.advance(0)

    def advance(self, work: float) -> None:
        self.done += work
        self.done_in_all += work
        share = self.done / self.expected
        if share > 0.8:
            share = 1 - 0.2 * math.exp(0.8 - share)
        position = min(self.start + share * self.expected, self.bar.total)
        if self.done_in_all:
            pace = (time.monotonic() - self.began) / self.done_in_all
            left = tqdm.format_interval(pace * (self.bar.total - position))
            self.bar.bar_format = f"{GAUGE_FORMAT}, about {left} left"
        self.bar.update(position - self.bar.n)


def notice(message: str) -> None:
    """Tell the user something about the run that is not a result."""
    if not (_first_rank() and _SHOWS_NOTICES.get()):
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
    if _first_rank():
        erase = "\r\033[K" if file.isatty() else ""
        print(f"{erase}{line}\n", end="", file=file, flush=True)


@contextmanager
def without_notices() -> Iterator[None]:
    before = _SHOWS_NOTICES.set(False)
    try:
        yield
    finally:
        _SHOWS_NOTICES.reset(before)
