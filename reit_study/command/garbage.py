"""Keep Python's garbage collector from slowing the start and the end of our processes."""

import atexit
import gc


def collect_rarely() -> None:
    """Importing torch makes many lasting objects, and scanning them takes a third of the start."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
