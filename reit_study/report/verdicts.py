"""The library's statistics and verdicts, under the one name that the notebooks import."""

from reit_core.evaluation.comparison import accuracy, percent
from reit_core.evaluation.verdicts import ONE_SEED_ALLOWANCE, RULE, Verdict, gain, judge, verdict

__all__ = [
    "ONE_SEED_ALLOWANCE",
    "RULE",
    "Verdict",
    "accuracy",
    "gain",
    "judge",
    "percent",
    "verdict",
]
