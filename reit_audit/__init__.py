"""Attack any image classifier, random or not, and say how much of its accuracy is left."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from reit_core import __version__ as __version__

if TYPE_CHECKING:
    from reit_audit.attacks.catalog import ATTACKS as ATTACKS
    from reit_audit.attacks.catalog import Attack as Attack
    from reit_audit.auditing.report import AuditReport as AuditReport
    from reit_audit.auditing.run import audit as audit
    from reit_audit.combining import worst_case as worst_case
    from reit_audit.comparison import compare as compare
    from reit_audit.curves import accuracy_curve as accuracy_curve
    from reit_audit.evaluation import EvaluationWarning as EvaluationWarning
    from reit_audit.evaluation import evaluate as evaluate
    from reit_audit.results import Result as Result
    from reit_audit.results import paired_difference as paired_difference

# Imported on first use, so that `reit --help` does not wait for torch.
_HOMES = {
    "audit": "auditing.run",
    "AuditReport": "auditing.report",
    "evaluate": "evaluation",
    "EvaluationWarning": "evaluation",
    "accuracy_curve": "curves",
    "ATTACKS": "attacks.catalog",
    "Attack": "attacks.catalog",
    "Result": "results",
    "paired_difference": "results",
    "compare": "comparison",
    "worst_case": "combining",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
