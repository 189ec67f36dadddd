"""Data movement: reshape, transpose, slice, concat, pad and gather. Fusion inlines most of it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

from devices.kernel.dtypes import I64, DType
from devices.kernel.expr import Expr, Scalar, index, lift
from devices.kernel.symbolic import Dim, Shape, product
from engine.graph.primitives import Append, Map, Reshape
from engine.graph.types import TensorType
from engine.graph.value import Value
from engine.ir import shape_tensors
from engine.ir.maps import (
    broadcast_index,
    broadcast_shapes,
    checked_shape,
    in_groups,
    in_range,
    pick,
    tabulate,
    when,
    wrap,
)
from engine.ir.sizes import axes_of, axis_of, check_rank, invalid, require_same, require_shape
from engine.ir.tracer import tracer

T = TypeVar("T")


def replaced(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    """A shape or an index with the item at a non-negative `axis` replaced by any number."""
    return (*items[:axis], *new, *items[axis + 1 :])


def full(shape: Sequence[Dim], value: Scalar, dtype: DType) -> Value:
    return tabulate(shape, lambda _: lift(value, dtype))


def arange(count: Dim, dtype: DType = I64) -> Value:
    return tabulate([count], lambda i: index(i[0]).cast(dtype))


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """Every size is literal: there is no -1, and 0 means none."""
    shape = checked_shape(shape)
    require_same(x.size, product(shape), "the counts of elements")
    if shape == x.shape:
        return x
    state = tracer()
    (output,) = state.emit(Reshape(), [x], [TensorType(x.dtype, checked_shape(shape))])
    if not output.known and shape_tensors.is_tracked(output.tensor):
        output.recipe, output.content = state.scopes[-1].nodes[-1], x.content
    return output


def transpose(x: Value, order: Sequence[int]) -> Value:
    """Axis n of the result is axis `order[n]` of `x`."""
    order = axes_of(order, x.rank)
    if len(order) != x.rank:
        raise invalid(f"{order} is not an order of {x.rank} axes")
    back = [order.index(axis) for axis in range(x.rank)]
    return tabulate([x.shape[axis] for axis in order], lambda i: x[tuple(i[n] for n in back)])


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != axis_of(source, x.rank)]
    order.insert(axis_of(target, x.rank), source)
    return transpose(x, order)


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    """`axes` are positions in the result."""
    rank = x.rank + len(axes)
    check_rank(rank)
    new, sizes = axes_of(axes, rank), iter(x.shape)
    shape = [1 if axis in new else next(sizes) for axis in range(rank)]
    return tabulate(shape, lambda i: x[tuple(i[n] for n in range(rank) if n not in new)])


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    gone = axes_of(axes, x.rank)
    for axis in gone:
        require_same(x.shape[axis], 1, "a squeezed size and 1")
    kept = [axis for axis in range(x.rank) if axis not in gone]
    return tabulate(
        [x.shape[axis] for axis in kept],
        lambda i: x[tuple(i[kept.index(n)] if n in kept else 0 for n in range(x.rank))],
    )


def expand(x: Value, shape: Sequence[Dim]) -> Value:
    """Broadcasts `x` and `shape` together."""
    whole = broadcast_shapes(x.shape, checked_shape(shape))
    return tabulate(whole, lambda i: x[broadcast_index(i, x.shape, whole)])


def broadcast_to(x: Value, shape: Sequence[Dim], what: str) -> Value:
    """Like `expand`, but `x` may not stretch `shape`."""
    expanded = expand(x, shape)
    require_shape(expanded, shape, what)
    return expanded


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Value:
    """`count` positions along an axis. The caller makes sure that all are in range."""
    axis = axis_of(axis, x.rank)
    shape = replaced(x.shape, axis, count)
    return tabulate(shape, lambda i: x[replaced(i, axis, start + i[axis] * step)])


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    *starts, end = accumulate(checked_sizes(sizes), initial=0)
    require_same(end, x.shape[axis_of(axis, x.rank)], "the sum of the parts and the axis")
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes)]


def checked_sizes(sizes: Sequence[Dim]) -> list[Dim]:
    return [checked_shape([size])[0] for size in sizes]


def concat(parts: Sequence[Value], axis: int) -> Value:
    return in_groups(lambda group: _joined(group, axis), parts)


def _joined(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis = axis_of(axis, first.rank)
    for part in parts[1:]:
        if (part.rank, part.dtype) != (first.rank, first.dtype):
            raise invalid(f"cannot join {first.type} and {part.type}")
        for other in set(range(first.rank)) - {axis}:
            require_same(first.shape[other], part.shape[other], f"the sizes of axis {other}")
    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    *starts, end = accumulate((part.shape[axis] for part in parts), initial=0)

    def at(i: Shape) -> Expr:
        return pick(i[axis], starts[1:], lambda n: parts[n][replaced(i, axis, i[axis] - starts[n])])

    joined = tabulate(replaced(first.shape, axis, end), at)
    return _marked_as_append(joined, parts, axis) if len(parts) == 2 else joined


def append_at(past: Value, new: Value, starts: Value, axis: int, length: Dim) -> Value:
    """`length` positions: for each sample (axis 0), `starts` of `past`, then `new`, then zeros.

    The caller makes sure that no start is beyond `past`, that `new` then fits, and that `length`
    is no less than that of `past`. A start of -1 stands for a fault, and gives anything.
    """

    def at(i: Shape) -> Expr:
        old, count = past[i], new.shape[axis]
        tracer().operands[-1].setdefault(new, 1)
        step = index(i[axis]) - starts[i[0]]
        fresh = new[replaced(i, axis, in_range(step, count))]
        return when(step < 0, old, when(step < count, fresh, 0))

    return _marked_as_append(
        tabulate(replaced(new.shape, axis, length), at), [past, new, starts], axis
    )


def _marked_as_append(result: Value, inputs: Sequence[Value], axis: int) -> Value:
    """Lets a stream see that `result`, the newest map, appends to a parameter."""
    outermost, *inner = tracer().scopes
    node = outermost.nodes[-1] if outermost.nodes and not inner else None
    if (
        node
        and isinstance(node.op, Map)
        and (node.inputs, node.outputs) == ((*inputs,), (result,))
        and inputs[0] in outermost.params
    ):
        outermost.nodes[-1] = replace(node, op=Append(node.op.counters, node.op.body, axis))
    return result


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def padded(x: Value, position: Sequence[Dim], fill: Expr | Scalar) -> Expr:
    """Inside `tabulate`: `x[position]`, or `fill` if that lies outside `x`."""
    inside = product((i >= 0) * (i < size) for i, size in zip(position, x.shape))
    return when(inside, x[tuple(position)], fill)


def pad(x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Value | Scalar = 0) -> Value:
    """Negative amounts crop. A tensor `fill` is a scalar."""
    shape = [low + size + high for low, size, high in zip(before, x.shape, after, strict=True)]
    return tabulate(
        shape,
        lambda i: padded(
            x, [n - low for n, low in zip(i, before)], fill[()] if isinstance(fill, Value) else fill
        ),
    )


def take(x: Value, indices: Value, axis: int) -> Value:
    """As NumPy's. Negative indices count from the end, and any other out of range is an error."""
    axis = axis_of(axis, x.rank)
    end = axis + indices.rank
    return tabulate(
        replaced(x.shape, axis, *indices.shape),
        lambda i: x[(*i[:axis], wrap(indices[i[axis:end]], x.shape[axis]), *i[end:])],
    )


def rows_at(table: Value, positions: Value) -> Value:
    """The rows of a matrix. Unlike with `take`, a negative position is an error."""
    require_shape(table, [None, None], "a table")
    return tabulate(
        [*positions.shape, table.shape[1]], lambda i: table[positions[i[:-1]].cast(I64), i[-1]]
    )
