"""Finds how far a model is from a reference, and the first node at which they part."""
