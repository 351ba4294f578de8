"""Passes that torch.compile makes faster on a GPU."""
