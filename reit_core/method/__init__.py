"""The method. layer.py is the paper's layer, and derivation.py is its supplement's S1–S7."""
