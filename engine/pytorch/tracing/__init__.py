"""Runs Python on fake tensors, and records the ATen operators that it calls."""
