"""Every released name and import path that has moved or gone. Nothing else imports this package.

Each file here covers one part of the product, and has two tables:

    MODULES   a released import path, and the module that now holds its code
    NAMES     for a module of today, each released name or Class.method that it has lost, and
              its place now, as "module:name"

A released function that the product no longer uses is defined below those tables. Nothing that a
table points to is imported until a program asks for it.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from reit_core.compat import audit, core, data, settings, study

_PARTS = (core, audit, data, settings, study)
MODULES = {old: new for part in _PARTS for old, new in part.MODULES.items()}
EMPTIED_PACKAGES = ("reit_core.data", "reit_core.evaluation", "reit_core.study")


def lost_names(module: str) -> dict[str, str]:
    return {old: new for part in _PARTS for old, new in part.NAMES.get(module, {}).items()}


def forwarding(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module`, which finds its lost names."""

    def find(name: str) -> Any:
        if name not in lost_names(module):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(lost_names(module)[name])

    return find


class ReleasedPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, self)
        if name in EMPTIED_PACKAGES:
            return ModuleSpec(name, None, is_package=True)
        if lost_names(name) and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _ForwardingLoader(name, spec.origin)
            return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Give the module itself, so that a patch through its old path takes effect."""
        sys.modules[module.__name__] = import_module(MODULES[module.__name__])


class _ForwardingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).setdefault("__getattr__", forwarding(module.__name__))
        for name, target in lost_names(module.__name__).items():
            owner, _, method = name.partition(".")
            if method:
                setattr(getattr(module, owner), method, _LostMethod(target))


class _LostMethod:
    def __init__(self, target: str) -> None:
        self.target = target

    def __get__(self, instance: Any, owner: type) -> Any:
        return resolve_name(self.target).__get__(instance, owner)


__getattr__ = forwarding(__name__)


def install() -> None:
    sys.meta_path.insert(0, ReleasedPaths())
