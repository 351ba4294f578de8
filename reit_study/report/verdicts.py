"""The library's statistics and verdicts, under the one name that the notebooks import."""

from reit_audit.comparison import accuracy, percent
from reit_audit.comparison import paired_gain as gain
from reit_audit.verdicts import RULE, Verdict, judge, limits

__all__ = ["RULE", "Verdict", "accuracy", "gain", "judge", "limits", "percent"]
