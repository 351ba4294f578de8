"""Stopping a long job at a safe point: at a time limit, or after Ctrl-C or SIGTERM.

A deadline is a moment on the clock of `time.time()`, or None for no limit. A job checks it only
just after it has saved its work, so every run makes some progress.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(KeyboardInterrupt):
    """The time limit has passed, and all finished work is saved."""

    def __init__(self) -> None:
        super().__init__("Stopped at the time limit with all work saved. Run it again to go on.")


def deadline_in(seconds: float | None) -> float | None:
    return None if seconds is None else time.time() + seconds


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.time() >= deadline


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that either signal sets. Only the main thread can receive them."""
    requested = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return
    before = [signal.signal(number, lambda *_: requested.set()) for number in numbers]
    try:
        yield requested
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
