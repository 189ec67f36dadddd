"""Arithmetic, activations, reductions, matrix products, transforms and random numbers."""
