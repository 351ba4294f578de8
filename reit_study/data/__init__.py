"""Data sets, and the layouts that they come in."""
