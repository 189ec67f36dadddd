"""Fused attention. The kernel itself is in attention.cuh; this fills in its operands."""

from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.module import Module, count
from devices.kernel.dtypes import F32
from devices.kernel.kernels import Attention
from devices.kernel.symbolic import ceil_div

_WARPS = 4


def attention(module: Module, body: Attention) -> None:
    module.include("attention")
    depth, width = body.d.extent, body.e.extent
    assert isinstance(depth, int) and isinstance(width, int)
    if width == 0:
        return
    # Wide heads take fewer queries at a time, to stay within 48 KiB of shared memory.
    rows = 4 if max(depth, width) <= 128 else 2
    tiles = ceil_div(body.m.extent, rows * _WARPS)
    m, n, d, e = (body.m,), (body.n,), (body.d,), (body.e,)

    function = CudaFunction()
    batch, tile = function.split("idx(blockIdx.x)", tiles)
    function.locate(batch, body.batch)
    for name, groups, operand in (
        ("query", (m, d), body.query),
        ("key", (n, d), body.key),
        ("value", (n, e), body.value),
    ):
        with function.closure(name, *groups):
            function.line(f"return {function.value(operand)};")
    with function.closure("score", m, n, produced=F32):
        function.line(f"return {function.value(body.score)};")
    with function.closure("write", m, e, produced=F32):
        function.store(body.stores)
    shape = f"{depth}, {width}, {rows}, {_WARPS}, {str(body.nan_to_zero).lower()}"
    sizes = f"{tile}, {function.dim(body.m.extent)}, {function.dim(body.n.extent)}"
    function.line(f"attend<{shape}>({sizes}, query, key, value, score, write);")
    threads = 32 * _WARPS
    module.run(module.define("attention", function, count(body.batch) * tiles, threads, threads))
