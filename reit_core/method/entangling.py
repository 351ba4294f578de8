"""Moved to entangle.py."""

from reit_core.method.entangle import entangle as entangle
from reit_core.method.entangle import token_settings as token_settings
from reit_core.method.entangle import weights_of as weights_of
