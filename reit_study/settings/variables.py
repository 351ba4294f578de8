"""Read a study's parameters from the variables of a notebook or a script."""

from types import ModuleType
from typing import Any

from reit_study.settings.fields import Settings
from reit_study.settings.run import Run

PARAMETERS = Settings.model_fields | Run.model_fields


def forget_settings(namespace: dict[str, Any]) -> None:
    """Delete the variables that are named as parameters. Call it above the parameters."""
    for name in PARAMETERS.keys() & namespace.keys():
        if not isinstance(namespace[name], ModuleType):
            del namespace[name]
