"""Runs a segment on a GPU, kernel by kernel or as a CUDA graph."""
