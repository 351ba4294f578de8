"""A time limit. A job checks it only just after saving, so that every run makes progress.

A deadline is a moment on the clock of `time.time()`, or None for no limit.
"""

import os
import time

DEADLINE_VARIABLE = "REIT_DEADLINE"


class OutOfTime(KeyboardInterrupt):
    """The time limit has passed, and all finished work is saved."""

    def __init__(self) -> None:
        super().__init__("Stopped at the time limit with all work saved. Run it again to go on.")


def deadline_in(seconds: float | None) -> float | None:
    return None if seconds is None else time.time() + seconds


def has_passed(deadline: float | None) -> bool:
    return out_of_time() or (deadline is not None and time.time() >= deadline)


def set_time_limit(seconds: float | None) -> None:
    if seconds is None:
        os.environ.pop(DEADLINE_VARIABLE, None)
    else:
        os.environ[DEADLINE_VARIABLE] = str(time.time() + seconds)


def out_of_time() -> bool:
    return time.time() >= float(os.environ.get(DEADLINE_VARIABLE, "inf"))
