"""Turns a decoder into one flat step over a paged KV cache."""
