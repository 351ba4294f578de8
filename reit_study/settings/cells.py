"""What a notebook's parameters cell says now.

A kernel remembers a variable after its line is deleted, and cannot tell a misspelt parameter from
a variable of a later cell. So the names come from the text of the cells that were just run.
"""

import ast
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from types import NoneType
from typing import Any

import numpy as np
import psutil

_MEMORY = "_reit_parameters"  # in the notebook's namespace
_INJECTED = "# Parameters"  # how papermill begins the cell that it adds
_PLAIN = (
    str,
    int,
    float,
    list,
    tuple,
    set,
    range,
    dict,
    PurePath,
    np.ndarray,
    np.generic,
    NoneType,
)
# The notebooks of release 0.1.0 set these to None where today's have `...`.
_RELEASED_BLANKS = ("images", "query_images", "backbone_steps")


@dataclass
class _LastReading:
    cells: int = 0  # how many had been run
    given: dict[str, Any] = field(default_factory=dict)


def read_parameters(namespace: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The variables that the parameters cell has set, without those left at `...`."""
    history, last = namespace.get("In", []), namespace.get(_MEMORY, _LastReading())
    *earlier, current = history[last.cells :] or [""]
    if "open_study(" not in current:  # a script, or a kernel that was told to keep no history
        names = [name for name in namespace if name not in ("In", "Out")]
        if "study" in namespace:  # then the later cells' variables are there too
            names = [name for name in names if name in known]
        return _values(namespace, names, known, injected=[])
    cells = [*earlier, current.partition("open_study(")[0].rpartition("\n")[0]]
    names_by_cell = [_assigned(cell) for cell in cells]
    start = _parameters_cell(cells, names_by_cell)
    if start is None:
        names = [name for names in names_by_cell for name in names]
        if "profile" in last.given:
            if any(name in known for name in names):
                raise ValueError("Run the parameters cell, which sets `profile`, before this one.")
            namespace[_MEMORY] = _LastReading(len(history), last.given)
            return last.given  # this cell was run again by itself
        start = max(len(cells) - 2, 0) if last.cells else 0
    elif start > 0 and cells[start].startswith(_INJECTED):
        # papermill's cell follows the notebook's own, which may set no profile. But a user may
        # also have given theirs the same heading, and have run it twice.
        run_twice = last.cells > 0 and cells[start - 1].startswith(_INJECTED)
        if not run_twice and any(name in known for name in names_by_cell[start - 1]):
            start -= 1
    names = [name for names in names_by_cell[start:] for name in names]
    injected = [n for cell in cells[start:] if cell.startswith(_INJECTED) for n in _assigned(cell)]
    given = _values(namespace, names, known, injected)
    namespace[_MEMORY] = _LastReading(len(history), given)
    return given


def _parameters_cell(cells: list[str], names_by_cell: list[list[str]]) -> int | None:
    """The last run of it. A cell that only overrides `profile` is not it."""
    header = {"profile", "recompute", "fresh"}
    candidates = [
        (not cell.startswith(_INJECTED), len(header.intersection(names)), number)
        for number, (cell, names) in enumerate(zip(cells, names_by_cell, strict=True))
        if "profile" in names
    ]
    return max(candidates)[-1] if candidates else None


def _assigned(cell: str) -> list[str]:
    try:
        statements = ast.parse(cell).body
    except SyntaxError:  # it never ran
        return []
    definitions = (ast.FunctionDef, ast.ClassDef)
    nodes = (n for s in statements if not isinstance(s, definitions) for n in ast.walk(s))
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


def _values(
    namespace: dict[str, Any], names: list[str], known: Collection[str], injected: list[str]
) -> dict[str, Any]:
    values = {n: namespace[n] for n in names if n in namespace and not n.startswith("_")}
    released_form = not any(value is ... for value in values.values())
    given = {}
    for name, value in values.items():
        if value is ... or not (name in known or isinstance(value, _PLAIN)):
            continue
        if value is None and released_form and name in _RELEASED_BLANKS and name not in injected:
            continue
        if name in injected and name in ("out", "data", "weights", "records"):
            value = _as_typed(name, value)
        given[name] = _python_value(value)
    return given


def _python_value(value: Any) -> Any:
    if isinstance(value, range):
        return list(value[:100_000])  # past any limit, without filling the memory
    if isinstance(value, set):
        return sorted(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _as_typed(name: str, value: Any) -> Any:
    """A path as papermill's command line has it. `-p out 2024.10` arrives as the number 2024.1."""
    if isinstance(value, int | float):
        with suppress(psutil.Error):
            for process in psutil.Process().parents()[:2]:  # a launcher may stand between
                words = process.cmdline()
                for option, key, text in zip(words, words[1:], words[2:], strict=False):
                    if option in ("-p", "--parameters") and key == name:
                        return text
    return value
