"""GEMM and convolution: a driver that makes tasks, cache blocking, and microkernels."""
