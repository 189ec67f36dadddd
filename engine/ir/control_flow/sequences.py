"""Sequences and optionals.

A sequence's `recipe` tells of elements that are known while tracing: a list of tensors, or the rows
of one. Operations then use those directly, and the sequence is built only if something needs it.
"""

from collections.abc import Sequence

from devices.kernel.dtypes import BOOL, I64, DType
from devices.kernel.expr import index
from devices.kernel.symbolic import Dim, product
from engine.errors import ShapeError
from engine.graph.control import Builtin, Cast, EmptySequenceType
from engine.graph.nodes import Node
from engine.graph.types import OptionalType, SequenceType, TensorType, Type
from engine.graph.value import Value
from engine.ir.control_flow.branches import integer
from engine.ir.control_flow.join_types import Incoming, TypeJoin
from engine.ir.control_flow.loops import Trip, repeat
from engine.ir.maps import from_dims, in_range, tabulate
from engine.ir.movement import concat, full, move_axis, replaced, reshape, take, unsqueeze
from engine.ir.reductions import scatter
from engine.ir.shape_tensors import dims
from engine.ir.sizes import axis_of, constant, invalid, require, require_same, static
from engine.ir.tracer import tracer

#: A longer sequence is not followed element by element.
MOST_TRACKED = 128
_ROWS = Builtin("rows")  # only ever a recipe


def sequence_of(tensors: Sequence[Value], dtype: DType | None = None) -> Value:
    """An empty one needs the `dtype`."""
    empty = [] if dtype is None else [EmptySequenceType(dtype)]
    declared = _joined([*empty, *(SequenceType(x.dtype, x.shape) for x in tensors)])
    sequence = _builtin("sequence", tensors, declared)
    if len(tensors) <= MOST_TRACKED:
        sequence.recipe = tracer().scopes[-1].nodes[-1]
    return sequence


def rows_of(x: Value) -> Value:
    """The sequence of a tensor's slices along its first axis."""
    (sequence,) = repeat(
        lambda number, carried: Trip([inserted(carried[0], row(x, number))]),
        [sequence_of([], x.dtype)],
        from_dims(x.shape[:1], shape=()),
    )
    sequence.recipe = Node(_ROWS, (x,), (sequence,))
    return sequence


def row(x: Value, number: Value) -> Value:
    """`x[number]`, for a number that is known to be in range."""
    return tabulate(x.shape[1:], lambda i: x[(in_range(number[()], x.shape[0]), *i)])


def length(sequence: Value) -> Value:
    if (stack := _stack_of(sequence)) is not None:
        return from_dims(stack.shape[:1], shape=())
    sequence, _, items = _opened(sequence)
    if items is not None:
        return constant(len(items), I64)
    return _builtin("length", [sequence], TensorType(I64, ()))


def item_at(sequence: Value, position: Value) -> Value:
    """If the type does not give its rank, there is a variant for each."""
    (sequence, declared, items), position = _opened(sequence), integer(position)
    if (stack := _stack_of(sequence)) is not None:
        return take(stack, position, 0)
    if isinstance(declared, EmptySequenceType):
        raise ShapeError(tracer().site.explain("the sequence is empty"))
    if items is not None and (n := _fixed(position, len(items))) is not None:
        return items[n]
    sizes = declared.shape
    if sizes is None:
        sizes = (None,) * int(static(_builtin("rank", [sequence, position], TensorType(I64, ()))))
    shape = tuple(tracer().symbol() if size is None else size for size in sizes)
    return _builtin("at", [sequence, position], TensorType(declared.dtype, shape))


def inserted(sequence: Value, tensor: Value, position: Value | None = None) -> Value:
    sequence, declared, items = _opened(sequence)
    at = [] if position is None else [integer(position)]
    if items is not None:
        n = _fixed(at[0], len(items), spare=1) if at else len(items)
        if n is not None:
            return sequence_of([*items[:n], tensor, *items[n:]], declared.dtype)
    joined = _joined([declared, SequenceType(tensor.dtype, tensor.shape)])
    return _builtin("insert", [sequence, tensor, *at], joined)


def erased(sequence: Value, position: Value | None = None) -> Value:
    sequence, declared, items = _opened(sequence)
    position = constant(-1, I64) if position is None else integer(position)
    if items is not None and (n := _fixed(position, len(items))) is not None:
        return sequence_of(replaced(items, n), declared.dtype)
    return _builtin("erase", [sequence, position], declared)


def concatenated(sequence: Value, axis: int, new_axis: bool = False) -> Value:
    """The elements joined along an axis, or stacked along a new one. There must be some."""
    if (stack := _stack_of(sequence)) is not None:
        require(stack.shape[0] > 0, "the sequence is empty")
        along = axis_of(axis, stack.rank - (not new_axis))
        moved = move_axis(stack, 0, along)
        if new_axis:
            return moved
        shape = stack.shape[1:]
        return reshape(moved, replaced(shape, along, stack.shape[0] * shape[along]))
    sequence, _, items = _opened(sequence)

    def part(tensor: Value) -> Value:
        return unsqueeze(tensor, [axis]) if new_axis else tensor

    if items:
        return concat(list(map(part, items)), axis)
    first, count = part(item_at(sequence, constant(0, I64))), length(sequence)
    along = axis_of(axis, first.rank)
    others = replaced(first.shape, along)

    def as_rows(trip: Value) -> Value:
        tensor = part(item_at(sequence, trip))
        for a, b in zip(replaced(tensor.shape, along), others, strict=True):
            require_same(a, b, "the sizes of the elements")
        return reshape(move_axis(tensor, along, 0), [tensor.shape[along], product(others)])

    def measure(trip: Value, carried: list[Value]) -> Trip:
        return Trip([carried[0] + from_dims(as_rows(trip).shape[:1], shape=())])

    def place(trip: Value, carried: list[Value]) -> Trip:
        (whole, start), rows = carried, as_rows(trip)
        places = tabulate(rows.shape[:1], lambda i: start[()] + index(i[0]))
        return Trip([scatter(whole, places, rows), start + from_dims(rows.shape[:1], shape=())])

    zero = constant(0, I64)
    (total,) = dims(count if new_axis else repeat(measure, [zero], count)[0])
    whole, _ = repeat(place, [blank([total, product(others)], first.dtype), zero], count)
    return move_axis(reshape(whole, [total, *others]), 0, along)


def blank(shape: Sequence[Dim], dtype: DType) -> Value:
    """A tensor to be written over."""
    return full(shape, "" if dtype.hasobject else 0, dtype)


def nothing(inner: Type) -> Value:
    """The empty optional."""
    return _builtin("nothing", [], OptionalType(inner))


def optional_of(value: Value) -> Value:
    if isinstance(value.type, OptionalType):
        return value
    return tracer().emit(Cast(), [value], [OptionalType(value.type)])[0]


def has_value(value: Value) -> Value:
    if not isinstance(value.type, OptionalType):
        return constant(True)
    return _builtin("has_value", [value], TensorType(BOOL, ()))


def present(value: Value) -> Value:
    """What an optional holds; it is an error if that is nothing. Any other value, as it is."""
    if not isinstance(value.type, OptionalType):
        return value
    inner = value.type.inner
    if isinstance(inner, TensorType):
        shape = (size if isinstance(size, int) else tracer().symbol() for size in inner.shape)
        inner = TensorType(inner.dtype, tuple(shape))
    return tracer().emit(Cast(), [value], [inner])[0]


def _opened(value: Value) -> tuple[Value, SequenceType, tuple[Value, ...] | None]:
    """A sequence, its type, and its elements if they are known."""
    sequence = present(value)
    if not isinstance(sequence.type, SequenceType):
        raise invalid(f"expected a sequence, got {sequence.type}")
    recipe = sequence.recipe
    return sequence, sequence.type, recipe.inputs if recipe and recipe.op != _ROWS else None


def _stack_of(sequence: Value) -> Value | None:
    """The tensor whose rows it is, if that is known."""
    return sequence.recipe.inputs[0] if sequence.recipe and sequence.recipe.op == _ROWS else None


def _fixed(position: Value, count: int, spare: int = 0) -> int | None:
    """A constant position that is in range, counted from the start."""
    if not position.known or not -count <= (n := int(position.array())) < count + spare:
        return None
    return n + count if n < 0 else n


def _joined(types: Sequence[SequenceType]) -> Type:
    return TypeJoin().join([Incoming(t, tracer().scopes[-1].equalities) for t in types])


def _builtin(name: str, inputs: Sequence[Value], result: Type) -> Value:
    return tracer().emit(Builtin(name), inputs, [result])[0]
