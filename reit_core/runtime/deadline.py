"""A time limit. A job checks it only just after saving, so that every run makes progress."""

import os
import time

# In the environment, so that `reit reproduce` can hand it to its kernels.
DEADLINE_VARIABLE = "REIT_DEADLINE"


class OutOfTime(KeyboardInterrupt):
    """The time limit has passed, and all finished work is saved."""

    def __init__(self) -> None:
        super().__init__("Stopped at the time limit with all work saved. Run it again to go on.")


def set_time_limit(seconds: float | None) -> None:
    """Set the limit, counted from now, for this process and its children. None lifts it."""
    if seconds is None:
        os.environ.pop(DEADLINE_VARIABLE, None)
    else:
        os.environ[DEADLINE_VARIABLE] = str(time.time() + seconds)


def out_of_time() -> bool:
    return time.time() >= float(os.environ.get(DEADLINE_VARIABLE, "inf"))


def stop_if_out_of_time() -> None:
    if out_of_time():
        raise OutOfTime
