"""A time limit. A job checks it only just after saving, so that every run makes progress.

A deadline is a moment on the clock of `time.time()`, or None for no limit.
"""

import time


class OutOfTime(KeyboardInterrupt):
    """The time limit has passed, and all finished work is saved."""

    def __init__(self) -> None:
        super().__init__("Stopped at the time limit with all work saved. Run it again to go on.")


def deadline_in(seconds: float | None) -> float | None:
    return None if seconds is None else time.time() + seconds


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.time() >= deadline
