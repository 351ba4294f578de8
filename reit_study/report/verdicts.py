"""The library's statistics and verdicts, under the one name that the notebooks import."""

from reit_audit.comparison import accuracy, percent
from reit_audit.verdicts import ONE_SEED_ALLOWANCE, RULE, Verdict, gain, judge, verdict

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
