"""In a notebook, a refusal or an interrupt is one line. Any other error keeps its traceback."""

import os
import traceback
from types import TracebackType
from typing import Any

from IPython.core.getipython import get_ipython

from reit_support.release import PACKAGES

REFUSALS = (ValueError, OSError, FloatingPointError, MemoryError)
RESUME = "Stopped. What was saved is kept: run it again to go on."


def show_refusals_in_one_line() -> None:
    if (shell := get_ipython()) and not os.environ.get("REIT_TRACEBACK"):
        shell.set_custom_exc((*REFUSALS, KeyboardInterrupt), _show)


def _show(shell: Any, kind: type, error: Any, trace: TracebackType, tb_offset: Any = None) -> None:
    if issubclass(kind, KeyboardInterrupt):
        error._render_traceback_ = lambda: [str(error) or RESUME]
    elif _raised_by_us(trace):
        error._render_traceback_ = lambda: [f"{kind.__name__}: {error}"]
    shell.showtraceback((kind, error, trace), tb_offset=tb_offset)
    vars(error).pop("_render_traceback_", None)  # so that %tb shows it all


def _raised_by_us(trace: TracebackType) -> bool:
    *_, (frame, _) = traceback.walk_tb(trace)
    return frame.f_globals.get("__name__", "").partition(".")[0] in PACKAGES
