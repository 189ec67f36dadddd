"""Traces branches, loops and sequences."""
