"""The notebooks' harness: data, settings, stored results, reports and the `reit` command."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from reit_core import __version__ as __version__

if TYPE_CHECKING:
    from reit_study.data.datasets import load_data as load_data
    from reit_study.experiments.example import example as example
    from reit_study.experiments.flops import full_count as full_count
    from reit_study.experiments.flops import matrix_count as matrix_count
    from reit_study.experiments.flops import paper_count as paper_count
    from reit_study.experiments.speed import speed_ratios as speed_ratios
    from reit_study.experiments.study import METHODS as METHODS
    from reit_study.experiments.study import Study as Study
    from reit_study.experiments.trace import closest_calls as closest_calls
    from reit_study.experiments.trace import luckiest as luckiest
    from reit_study.experiments.trace import square_trace as square_trace
    from reit_study.report import pictures as pictures
    from reit_study.report import plots as plots
    from reit_study.report import verdicts as verdicts
    from reit_study.report import wording as wording
    from reit_study.report.gains import Gains as Gains
    from reit_study.report.gains import gains_by_seed as gains_by_seed
    from reit_study.report.tables import show as show
    from reit_study.resources import reported as reported
    from reit_study.settings.fields import METHOD_LABELS as METHOD_LABELS
    from reit_study.settings.opening import open_study as open_study
    from reit_study.settings.profiles import profile_settings as profile_settings
    from reit_study.settings.variables import forget_settings as forget_settings

# Imported on first use, so that `reit --help` does not wait for torch.
_HOMES = {
    "open_study": "settings.opening",
    "forget_settings": "settings.variables",
    "profile_settings": "settings.profiles",
    "METHOD_LABELS": "settings.fields",
    "load_data": "data.datasets",
    "Study": "experiments.study",
    "METHODS": "experiments.study",
    "example": "experiments.example",
    "speed_ratios": "experiments.speed",
    "full_count": "experiments.flops",
    "matrix_count": "experiments.flops",
    "paper_count": "experiments.flops",
    "square_trace": "experiments.trace",
    "closest_calls": "experiments.trace",
    "luckiest": "experiments.trace",
    "reported": "resources",
    "Gains": "report.gains",
    "gains_by_seed": "report.gains",
    "show": "report.tables",
    "pictures": "report",
    "plots": "report",
    "verdicts": "report",
    "wording": "report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_HOMES[name]}.{name}")


def __dir__() -> list[str]:
    return __all__
