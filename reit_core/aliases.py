"""Released import paths, each of which gives the module that now holds its code."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "reit_core.cli": "reit_study.command.cli",
    "reit_core.study.check": "reit_study.command.check",
    "reit_core.study.dry_run": "reit_study.experiments.dry_run",
    "reit_core.study.models": "reit_study.experiments.models",
    "reit_core.study.pages": "reit_study.report.pages",
    "reit_core.study.parameters": "reit_study.settings.parameters",
    "reit_core.study.plots": "reit_study.report.plots",
    "reit_core.study.profiles": "reit_study.settings.profiles",
    "reit_core.study.report": "reit_study.report.report",
    "reit_core.study.resources": "reit_study.resources",
    "reit_core.study.runner": "reit_study.command.runner",
    "reit_core.study.shipped": "reit_study.experiments.shipped",
    "reit_core.study.speed": "reit_study.experiments.speed",
    "reit_core.study.store": "reit_study.experiments.store",
    "reit_core.study.study": "reit_study.experiments.study",
    "reit_core.study.tables": "reit_study.report.tables",
    "reit_core.study.verdicts": "reit_study.report.verdicts",
    "reit_core.training.datasets": "reit_core.data.datasets",
    "reit_core.training.images": "reit_core.data.images",
    "reit_core.training.sources": "reit_core.data.sources",
}


class Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
