"""Operators that give the same elements another shape or order, or join and repeat them."""

from collections.abc import Sequence

from devices.kernel.dtypes import I64
from engine import ir
from engine.frontends.onnx.ops.standard.older_opsets import with_attributes
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Value
from engine.ir.shape_tensors import per_axis


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Reshape", since=5)
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    entries = [
        _entry(size, x.shape[axis] if axis < x.rank and not allowzero else 0)
        for axis, size in enumerate(per_axis(shape))
    ]
    ir.require(sum(missing for _, missing in entries) <= 1, "more than one size is -1")
    others = ir.product(size for size, _ in entries)
    if others == 0 and any(missing == 1 for _, missing in entries):
        raise ir.invalid("a size of -1 cannot be worked out beside a size of 0")
    rest = 0 if others == 0 else x.size // others
    return ir.reshape(x, [ir.choose(missing, rest, size) for size, missing in entries])


def _entry(size: Dim, copied: Dim) -> tuple[Dim, Dim]:
    """An entry of the shape, with 0 as `copied` and -1 as 1, and whether it was -1."""
    if size == copied or ir.assume(size >= 0 if copied == 0 else size > 0):
        return size, 0
    if ir.assume(ir.same(size, -1)):
        return 1, 1
    if ir.assume(ir.same(size, 0)):
        return copied, 0
    ir.require(size >= -1, "a size would be ", size)
    return ir.larger(size + ir.same(size, 0) * copied, size < 0), size < 0


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else ir.axis_of(axis, x.rank)
    return ir.reshape(x, [ir.product(x.shape[:axis]), ir.product(x.shape[axis:])])


def _is_one(size: Dim) -> bool:
    """The rank depends on it, so there is a variant for either answer."""
    return not ir.assume(1 - ir.same(size, 1)) and bool(ir.static_size(ir.same(size, 1)))


@with_attributes("Squeeze", axes=I64)
@operator("Squeeze", since=13)
def squeeze(x: Value, axes: Value | None = None) -> Value:
    chosen = () if axes is None else ir.static_ints(axes)
    return ir.squeeze(x, chosen or [axis for axis, size in enumerate(x.shape) if _is_one(size)])


@with_attributes("Unsqueeze", axes=I64)
@operator("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return ir.unsqueeze(x, ir.static_ints(axes))


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ir.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Concat", since=4)
def concat(*parts: Value, axis: int) -> Value:
    return ir.concat(parts, axis)


@operator("Expand", since=8)
def expand(x: Value, shape: Value) -> Value:
    return ir.expand(x, per_axis(shape))


@operator("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    counts = per_axis(repeats)
    if len(counts) != x.rank:
        raise ir.invalid(f"there are {len(counts)} repeats for {x.rank} axes")
    for count in counts:
        ir.require(count >= 0, "a count of repeats is ", count)
    return ir.tabulate(
        [size * count for size, count in zip(x.shape, counts)],
        lambda i: x[tuple(n if c == 1 else n % size for n, size, c in zip(i, x.shape, counts))],
    )


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    images, channels, height, width = _blocked_shape(x, blocksize, mode)
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = ir.reshape(x, [images, blocksize, blocksize, depth, height, width])
        blocks = ir.transpose(blocks, [0, 3, 4, 1, 5, 2])
    else:
        blocks = ir.reshape(x, [images, depth, blocksize, blocksize, height, width])
        blocks = ir.transpose(blocks, [0, 1, 4, 2, 5, 3])
    return ir.reshape(blocks, [images, depth, height * blocksize, width * blocksize])


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    images, channels, height, width = _blocked_shape(x, blocksize, mode)
    rows, columns = height // blocksize, width // blocksize
    blocks = ir.reshape(x, [images, channels, rows, blocksize, columns, blocksize])
    blocks = ir.transpose(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return ir.reshape(blocks, [images, channels * blocksize**2, rows, columns])


def _blocked_shape(x: Value, blocksize: int, mode: str) -> ir.Shape:
    if x.rank != 4 or blocksize < 1 or mode not in ("DCR", "CRD"):
        raise ir.invalid("it needs 4 axes, a positive block size, and the mode DCR or CRD")
    return x.shape
