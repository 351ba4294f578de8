"""Moved to step.py."""

from reit_core.training.step import unfused_attention as unfused_attention
from reit_core.training.step import uses_bf16 as uses_bf16
