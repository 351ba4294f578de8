"""The training objectives, the one loop that runs them, and checkpoints."""
