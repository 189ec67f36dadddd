"""Every call into CuPy and nvmath. Addresses and handles cross this seam as plain integers."""

from devices.cuda.bindings.cublaslt import BLAS_WORKSPACE, PRECISIONS, Gemm, Layout
from devices.cuda.bindings.gpu import LEGACY_STREAM, Gpu
from devices.cuda.bindings.libraries import Libraries, Refused

__all__ = [
    "BLAS_WORKSPACE",
    "LEGACY_STREAM",
    "PRECISIONS",
    "Gemm",
    "Gpu",
    "Layout",
    "Libraries",
    "Refused",
]
