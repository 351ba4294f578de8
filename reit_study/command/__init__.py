"""The `reit` command, and the runner of notebooks."""

import atexit
import gc


def collect_rarely() -> None:
    """Python's garbage collector would spend a third of the start on torch's lasting objects."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
