"""Moved to entangle.py."""

from reit_core.method.entangle import expectations as expectations
from reit_core.method.entangle import mean_mode as mean_mode
from reit_core.method.entangle import token_mode as token_mode
