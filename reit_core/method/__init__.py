"""The method. Start with layer.py, and go on to tokens.py and derivation.py."""
