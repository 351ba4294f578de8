"""Moved to checks.py."""

from reit_audit.checks import check_layout as check_layout
