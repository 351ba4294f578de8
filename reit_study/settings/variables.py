"""Read a study's parameters from a notebook's or a script's variables.

A kernel keeps a variable after its line is deleted, and later cells make variables of their own.
So a notebook calls `forget_settings` above its parameters, and what is new by `open_study` is
what the user set.
"""

from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Real
from pathlib import PurePath
from types import ModuleType, NoneType
from typing import Any

import numpy as np
from IPython.core.getipython import get_ipython

from reit_study.settings.fields import Settings
from reit_study.settings.run import Run
from reit_support.progress import notice
from reit_support.settings import unknown

PARAMETERS = Settings.model_fields | Run.model_fields
MEMORY = "_reit_memory"  # the variable in which a namespace keeps its `Memory`
_SCALARS = (str, Real, PurePath, np.generic, NoneType)
_COLLECTIONS = (list, tuple, set, range, dict, np.ndarray)


@dataclass
class Memory:
    earlier: dict[str, Any] = field(default_factory=dict)  # variables from before the parameters
    refused: list[str] = field(default_factory=list)
    read_in_cell: int | None = None  # the kernel's count of cells, once they have been read


def forget_settings(namespace: dict[str, Any]) -> None:
    """Delete the variables that are named as settings. Call it above the parameters."""
    refused = namespace.get(MEMORY, Memory()).refused
    forgotten = [name for name in _variables(namespace) if name in PARAMETERS or name in refused]
    if forgotten and MEMORY not in namespace:  # the notebook's first run, so they are not stale
        notice(f"Warning: set above forget_settings, and so not used: {', '.join(forgotten)}.")
    for name in forgotten:
        del namespace[name]
    namespace[MEMORY] = Memory(earlier=_variables(namespace))


def read_variables(namespace: dict[str, Any]) -> dict[str, Any]:
    """The parameters among the new variables. One that may be a misspelt parameter is refused."""
    is_globals = "__name__" in namespace
    memory = namespace.setdefault(MEMORY, Memory()) if is_globals else Memory()
    new = {
        name: value
        for name, value in _variables(namespace).items()
        if value is not ... and value is not memory.earlier.get(name, ...)
    }
    given = {name: value for name, value in new.items() if name in PARAMETERS}
    cell = shell.execution_count if (shell := get_ipython()) else 0
    if memory.read_in_cell is None:
        others = [name for name in new if name not in given]
        memory.refused = [n for n in others if not is_globals or _may_be_misspelt(n, new[n])]
        if memory.refused:
            hint = " Begin a variable of your own with _." if is_globals else ""
            raise ValueError(unknown("parameter", memory.refused[0], PARAMETERS) + hint)
    elif memory.read_in_cell != cell and given:
        notice(
            f"Warning: the study reads {', '.join(given)} as the kernel holds them, and a deleted "
            "line or a later cell may have set them. Run the notebook from its top, with "
            "reit_study.forget_settings(globals()) above the parameters."
        )
    memory.read_in_cell = cell
    return given


def _variables(namespace: dict[str, Any]) -> dict[str, Any]:
    """Those that are named as a parameter, or that hold plain data."""
    return {
        name: value
        for name, value in namespace.items()
        if not name.startswith("_") and name not in ("In", "Out")
        if name in PARAMETERS or isinstance(value, _SCALARS + _COLLECTIONS)
        if not isinstance(value, ModuleType)  # such as `statistics`
    }


def _may_be_misspelt(name: str, value: Any) -> bool:
    """Any number or text may be meant as a setting. A list may also be there to gather results."""
    is_close = get_close_matches(name.lower(), PARAMETERS, cutoff=0.75)
    return isinstance(value, _SCALARS) or bool(is_close)


def is_in_batch() -> bool:
    return hasattr(get_ipython(), "kernel") and not is_interactive()


def is_interactive() -> bool:
    """Whether a person runs the cells, in Jupyter or Colab. papermill allows no input."""
    kernel = getattr(get_ipython(), "kernel", None)
    return bool(kernel and kernel.get_parent()["content"].get("allow_stdin"))
