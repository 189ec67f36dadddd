"""Checks and times the CUDA back end on a machine with a GPU: `python -m bench.gpu`."""
