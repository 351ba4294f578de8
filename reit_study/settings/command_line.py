"""Make sure that a value from the command line is the one that a notebook runs with."""

import ast
import json
import os
from contextlib import suppress
from typing import Any

from IPython.core.getipython import get_ipython

from reit_study.settings.profiles import Settings, profile_settings
from reit_study.settings.run import PARAMETERS_VARIABLE, Run


def with_command_line(given: dict[str, Any]) -> dict[str, Any]:
    """Add the command line's values to a notebook's. Stop if it has overwritten a setting.

    The command line always decides where and whether to compute.
    """
    commanded = _from_reproduce() or _from_papermill()
    settings = {k: v for k, v in (commanded | given).items() if k in Settings.model_fields}
    for key in settings:
        if key in commanded and key in given:
            asked = profile_settings(**settings | {key: commanded[key]})
            if getattr(asked, key) != getattr(profile_settings(**settings), key):
                raise ValueError(
                    f"The command line gives {key} = {commanded[key]}, and the notebook then sets "
                    f"it to {given[key]}. Set it only in the cell tagged parameters, or give the "
                    "same value."
                )
    run = {k: v for k, v in commanded.items() if k in Run.model_fields and v}
    return given | settings | run


def _from_reproduce() -> dict[str, Any]:
    return json.loads(os.environ.get(PARAMETERS_VARIABLE, "{}"))


def _from_papermill() -> dict[str, Any]:
    """The values of `papermill -p`.

    They are overwritten before any code of ours need have run. Their only trace in the kernel is
    then the cell that papermill writes, with one `name = literal` for each.
    """
    shell = get_ipython()
    kernel = getattr(shell, "kernel", None)
    if shell is None or (kernel and kernel.get_parent()["content"].get("allow_stdin")):
        return {}  # a script, or a person in Jupyter
    cells = [cell for cell in shell.user_ns["In"] if cell.startswith("# Parameters\n")]
    values = {}
    with suppress(SyntaxError, ValueError):  # a user's cell under the same heading
        for statement in ast.parse(cells[-1] if cells else "").body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    values[name] = ast.literal_eval(value)
    return values
