"""Released names of the settings, the notebooks' parameters and the command line."""

MODULES: dict[str, str] = {
    "reit_core.cli": "reit_study.command.cli",
    "reit_core.commands": "reit_study.command",
    "reit_core.study.check": "reit_study.command.check",
    "reit_core.study.parameters": "reit_study.settings.parameters",
    "reit_core.study.profiles": "reit_study.settings.profiles",
    "reit_core.study.runner": "reit_study.command.runner",
}
NAMES: dict[str, dict[str, str]] = {
    "reit_study.settings.profiles": {
        "Filled": "reit_study.settings.fields:Filled",
        "Text": "reit_study.settings.fields:Text",
    },
    "reit_study.command": {
        "evaluate_command": "reit_study.command.evaluate:evaluate_command",
        "fetch_command": "reit_study.command.fetch:fetch_command",
        "train_command": "reit_study.command.train:train_command",
    },
}
