"""What long jobs share: safe files, seeds, devices, progress and signals."""
