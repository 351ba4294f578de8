"""Moved to derivation.py."""

from reit_core.method.derivation import entangled_term as entangled_term
from reit_core.method.derivation import s7_gradient as s7_gradient
from reit_core.method.derivation import search_partner as search_partner
