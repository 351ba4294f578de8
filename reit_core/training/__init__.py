"""Data sets, the training objectives, the loop and checkpoints."""
