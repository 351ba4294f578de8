"""Moved to checks.py and images.py."""

from importlib import import_module
from typing import Any

from reit_audit.images import check_bound as check_bound


def __getattr__(name: str) -> Any:
    if name != "check_layout":
        raise AttributeError(name)
    return import_module("reit_audit.checks").check_layout
