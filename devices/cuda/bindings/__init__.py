"""Every call into CuPy and nvmath. Callers see addresses and handles as plain integers."""

from devices.cuda.bindings.cublaslt import BLAS_WORKSPACE, PRECISIONS, Gemm, Layout
from devices.cuda.bindings.gpu import LEGACY_STREAM, Gpu
from devices.cuda.bindings.libraries import Libraries, Refused, compiler_options

__all__ = [
    "BLAS_WORKSPACE",
    "LEGACY_STREAM",
    "PRECISIONS",
    "Gemm",
    "Gpu",
    "Layout",
    "Libraries",
    "Refused",
    "compiler_options",
]
