"""Measures a model's error against a reference, and finds the first node that diverges."""
