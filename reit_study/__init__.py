"""The notebooks' harness: data, settings, stored results, reports and the `reit` command."""

from functools import cache
from typing import Any

from reit_support import __version__ as __version__


@cache
def _lazy() -> Any:
    """The names are listed in __init__.pyi, and each is imported on first use.

    So is lazy_loader itself, because `python -m reit_study.install` runs before it is installed.
    """
    import lazy_loader

    return lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    load, _, names = _lazy()
    return names if name == "__all__" else load(name)


def __dir__() -> list[str]:
    return __getattr__("__all__")
