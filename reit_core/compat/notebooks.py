"""`open_study` for the notebooks of release 0.1.0, which do not call `forget_settings`.

They rely on a deleted line being forgotten, and their later cells reuse the names of settings. So
the kernel's history tells here which variables are left from an earlier run. The values are read
as they are for any notebook.
"""

import re
from collections.abc import Collection
from typing import Any

from IPython.core.getipython import get_ipython

from reit_core.runtime.progress import notice
from reit_study.settings import opening
from reit_study.settings.variables import MEMORY, PARAMETERS, Memory

_OPENINGS = "_reit_openings"  # the length of the history at each call
_BLANK_LISTS = ("milestones", "retrained_stds", "backbone_attacks")


def open_study(name: str, namespace: dict[str, Any] | None = None, **parameters: Any) -> Any:
    return open_released(name, namespace or {}, (), parameters)


def read_parameters(namespace: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    _forget_earlier_runs(namespace)
    earlier = namespace.get(MEMORY, Memory()).earlier
    given = {name: namespace[name] for name in known if name in namespace and name not in earlier}
    return {name: value for name, value in given.items() if value is not ...}


def open_released(
    name: str, namespace: dict[str, Any], blanks: Collection[str], parameters: dict[str, Any]
) -> Any:
    """None keeps the profile's value for each of `blanks`, and for a list."""
    _forget_earlier_runs(namespace)
    if "__name__" in namespace:
        namespace.setdefault(MEMORY, Memory())  # so that the copy shares it
    blank = {key: ... for key in (*blanks, *_BLANK_LISTS) if namespace.get(key) is None}
    return opening.open_study(name, namespace | blank, **parameters)


def _forget_earlier_runs(namespace: dict[str, Any]) -> None:
    shell: Any = get_ipython()
    if shell is None or namespace is not shell.user_ns:
        return
    cells = list(shell.history_manager.input_hist_raw)
    cells[-1] = cells[-1].partition("open_study(")[0]
    openings = namespace.setdefault(_OPENINGS, [0])
    since = openings[-1]
    openings.append(len(cells))
    starts = [n for n in range(since, len(cells)) if _assigns(cells[n], "profile")]
    if not starts:
        return
    start = max((n for n in starts if _is_parameters_cell(cells[n])), default=starts[0])
    above = {cell for cell in cells[: openings[1]] if not _assigns(cell, "profile")}
    this_run = [cell for cell in cells[since:start] if cell in above] + cells[start:]
    stale = (_words(cells) - _words(this_run)) & namespace.keys()
    namespace[MEMORY] = Memory(earlier={name: namespace[name] for name in stale})
    if unused := sorted(stale & PARAMETERS.keys()):
        notice(f"Not used, because they are left from an earlier run: {', '.join(unused)}.")


def _is_parameters_cell(cell: str) -> bool:
    """Whether it has the released notebooks' form, and is not papermill's or a later override."""
    return _assigns(cell, "fresh") and not cell.startswith("# Parameters")


def _assigns(cell: str, name: str) -> bool:
    return re.search(rf"^{name} *=", cell, re.MULTILINE) is not None


def _words(cells: list[str]) -> set[str]:
    code = re.sub("#.*", "", "\n".join(cells))
    return set(re.findall(r"(?<![.\w])\w+", code))
