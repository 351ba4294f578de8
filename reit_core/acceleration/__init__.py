"""Faster passes: compiled, captured as CUDA graphs, or through a faster library on a CPU."""
