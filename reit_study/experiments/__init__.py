"""Training, attacking and measuring, through a store that keeps each result once."""
