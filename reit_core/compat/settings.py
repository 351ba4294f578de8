"""Released names of the settings, the notebooks' parameters and the command line."""

from typing import Any

MODULES: dict[str, str] = {
    "reit_core.cli": "reit_study.command.cli",
    "reit_core.commands": "reit_study.command",
    "reit_core.study.check": "reit_study.command.check",
    "reit_core.study.parameters": "reit_core.compat.settings",
    "reit_core.study.profiles": "reit_study.settings.profiles",
    "reit_core.study.runner": "reit_study.command.runner",
    "reit_study.settings.cells": "reit_core.compat.notebooks",
    "reit_study.settings.parameters": "reit_core.compat.notebooks",
}
NAMES: dict[str, dict[str, str]] = {
    "reit_study.settings.profiles": {
        "recorded_settings": "reit_study.experiments.migrations:recorded_settings",
        "Filled": "reit_study.settings.types:Filled",
        "Text": "reit_study.settings.types:Text",
    },
    "reit_study.command.cli": {"EXAMPLES": "reit_study.command.arguments:EXAMPLES"},
    "reit_study.command.runner": {
        "SECONDS_BETWEEN_LOG_LINES": "reit_study.command.kernel:SECONDS_BETWEEN_LOG_LINES",
    },
    "reit_study.command": {
        "evaluate_command": "reit_study.command.evaluate:evaluate_command",
        "fetch_command": "reit_study.command.fetch:fetch_command",
        "train_command": "reit_study.command.train:train_command",
    },
}


def open_study(name: str, namespace: dict[str, Any]) -> Any:
    """`reit_core.study.parameters.open_study`, whose notebooks leave a setting blank with None."""
    from reit_core.compat.notebooks import open_released

    has_none_for_blank = not any(value is ... for value in namespace.values())
    blanks = ("images", "query_images", "backbone_steps") if has_none_for_blank else ()
    return open_released(name, namespace, blanks, {})
