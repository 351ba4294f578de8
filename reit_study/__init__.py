"""The notebooks' harness: data, settings, stored results, reports and the `reit` command."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from reit_core import __version__ as __version__

if TYPE_CHECKING:
    from reit_study.data.datasets import load_data as load_data
    from reit_study.settings.parameters import open_study as open_study

# Imported on first use, so that `reit --help` does not wait for torch.
_HOMES = {
    "open_study": "settings.parameters",
    "load_data": "data.datasets",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
