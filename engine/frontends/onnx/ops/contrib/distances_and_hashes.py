"""The distances, hashes and alignments of com.microsoft, from skl2onnx and Whisper's tools."""

from collections.abc import Sequence

import numpy as np

from devices.kernel.dtypes import I32, STRING, U32, Array
from engine import ir
from engine.frontends.common.linalg import squared_distances
from engine.frontends.onnx.ops.contrib.fused import DOMAIN
from engine.frontends.onnx.registry import operator
from engine.ir import TensorType, Value

_WORD = 0xFFFFFFFF


@operator("CDist", domain=DOMAIN)
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    if metric not in ("euclidean", "sqeuclidean"):
        raise ir.unsupported(f"the metric {metric!r} is not implemented")
    squares = squared_distances(ir.widened(a), ir.widened(b))
    return (ir.sqrt(squares) if metric == "euclidean" else squares).cast(a.dtype)


@operator("MurmurHash3", domain=DOMAIN, on_host=True)
def murmur_hash(x: Value, *, seed: int = 0, positive: int = 1) -> Value:
    (hashes,) = ir.call_host("murmur_hash", [x], [TensorType(U32, x.shape)], seed=seed & _WORD)
    return hashes if positive else ir.elementwise(lambda word: word.bitcast(I32), hashes)


@ir.host_function("murmur_hash")
def _hash_elements(x: Array, *, seed: int) -> Array:
    keys = (
        [text.encode() for text in x.flat] if x.dtype == STRING else map(np.generic.tobytes, x.flat)
    )
    return np.array([_hash(key, seed) for key in keys], U32).reshape(x.shape)


def _hash(key: bytes, state: int) -> int:
    """The 32-bit form of MurmurHash3."""

    def turned(word: int, bits: int) -> int:
        return (word << bits | word >> 32 - bits) & _WORD

    for start in range(0, len(key), 4):
        word = int.from_bytes(key[start : start + 4], "little")
        state ^= turned(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        if start + 4 <= len(key):
            state = (turned(state, 13) * 5 + 0xE6546B64) & _WORD
    state ^= len(key)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & _WORD
    return state


@operator("UnfoldTensor", domain=DOMAIN)
def unfold(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    axis = ir.axis_of(dim, x.rank)
    if min(size, step) < 1:
        raise ir.invalid("size and step must be positive")
    ir.require(x.shape[axis] >= size, "an axis of ", x.shape[axis], f" has no slice of {size}")
    shape = ir.replaced(x.shape, axis, (x.shape[axis] - size) // step + 1)
    return ir.tabulate(
        [*shape, size], lambda i: x[ir.replaced(i[:-1], axis, i[axis] * step + i[-1])]
    )


@operator("DynamicTimeWarping", domain=DOMAIN, on_host=True)
def dynamic_time_warping(costs: Value) -> Sequence[Value]:
    rows, columns = costs.shape[-2:]
    ir.require(rows * columns > 0, "there are no costs")
    matrix = ir.reshape(costs, [rows, columns])
    return ir.call_host("cheapest_path", [matrix], [TensorType(I32, (2, ir.size()))])


@ir.host_function("cheapest_path")
def _cheapest_path(costs: Array) -> Array:
    """The rows and the columns of the way from the first corner to the last."""
    rows, columns = costs.shape
    totals = np.full((rows + 1, columns + 1), np.inf, costs.dtype)
    totals[0, 0], moves = 0, np.zeros((rows, columns), np.intp)
    for diagonal in range(rows + columns - 1):
        r = np.arange(max(diagonal - columns + 1, 0), min(diagonal + 1, rows))
        c = diagonal - r
        both, down, along = totals[r, c], totals[r, c + 1], totals[r + 1, c]
        # A move must be better than both others, or else the path goes along its row.
        best = [(both < down) & (both < along), (down < both) & (down < along)]
        moves[r, c] = np.select(best, [0, 1], 2)
        totals[r + 1, c + 1] = costs[r, c] + np.choose(moves[r, c], [both, down, along])
    row, column, path = rows - 1, columns - 1, []
    while row >= 0 and column >= 0:
        path.append((row, column))
        row, column = row - (moves[row, column] != 2), column - (moves[row, column] != 1)
    return np.array(path[::-1], I32).T.copy()
