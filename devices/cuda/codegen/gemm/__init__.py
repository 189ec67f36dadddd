"""GEMM and implicit-GEMM convolution: cuBLASLt, tensor cores, GEMV, and a plain SIMT kernel."""
