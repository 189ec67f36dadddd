"""Kernels that multiply no matrices: elementwise work, reductions, scan, sort and scatter."""
