"""Moved to entangle.py."""

from reit_core.method.entangle import entangled_layers as entangled_layers
from reit_core.method.entangle import seed_tokens as seed_tokens
