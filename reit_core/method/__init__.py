"""The method. Start with tokens.py. This package depends on torch and timm alone."""
