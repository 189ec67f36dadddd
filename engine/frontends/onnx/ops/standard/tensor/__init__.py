"""Operators that make, convert, reshape, cut and index tensors."""
