"""Loops that stack a value from each trip.

Each trip scatters its row into a carried buffer, which the compiler updates in place. If the count
of trips is not known beforehand, an outer loop doubles the buffers whenever the inner one has
filled them. Rows whose size only the body knows go into a sequence instead. The other way
round, a sequence that each trip only appends to is collected as a buffer.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from devices.kernel.dtypes import BOOL, I64, on_host_only
from devices.kernel.symbolic import Dim, Shape, larger, product, substitute
from engine.graph.control import Builtin, EmptySequenceType
from engine.graph.types import SequenceType, TensorType, Type
from engine.graph.value import Value
from engine.ir.control_flow.branches import if_else
from engine.ir.control_flow.loops import (
    Body,
    TracedBody,
    Trip,
    emit_loop,
    hoist_guards,
    is_true,
    proceeds,
    repeat,
    trace_body,
)
from engine.ir.control_flow.sequences import blank, concatenated, inserted, rows_of, sequence_of
from engine.ir.functions import minimum, where
from engine.ir.maps import from_dims, tabulate
from engine.ir.movement import concat, narrow, padded, reshape, unsqueeze
from engine.ir.reductions import scatter
from engine.ir.shape_tensors import dims
from engine.ir.sizes import constant, static

_FIRST_CAPACITY = 8
#: The most trips that are unrolled because each changes the rank of a carried value.
_MOST_PEELED = 32


def collect(
    body: Body, initial: Sequence[Value], limit: Value | None = None, go: Value | None = None
) -> tuple[list[Value], list[Value]]:
    """Like `repeat`, but also returns what the trips collected, each along a new first axis."""
    return _collect(body, initial, limit, go, 0)


def _collect(
    body: Body, initial: Sequence[Value], limit: Value | None, go: Value | None, peeled: int
) -> tuple[list[Value], list[Value]]:
    zero = constant(0, I64)
    if limit is not None and limit.known and limit.array() == 1 and is_true(go):
        trip = body(zero, list(initial))
        return list(trip.carried), [unsqueeze(value, [0]) for value in trip.collected]
    traced = trace_body(body, initial)
    outputs = [_ScanOutput(value, traced) for value in traced.trip.collected]
    if traced.mismatch:
        if peeled == _MOST_PEELED:
            raise traced.mismatch
        if not static(proceeds(zero, limit, go)):
            return list(initial), [output.nothing() for output in outputs]
        return _after_one_trip(body, initial, limit, peeled)
    traced, appended = _without_appends(traced, initial)
    outputs += appended.values()
    hoist_guards(traced)
    starts = [zero, *(initial[n] for n in traced.varying)]
    rows: Dim | None = None
    if all(output.row is None for output in outputs):
        state = _run(traced, outputs, [*starts, *(c.start(0) for c in outputs)], limit, go)
    elif limit is not None and is_true(traced.trip.go):
        rows = larger(dims(limit if go is None or is_true(go) else where(go, limit, 0))[0], 0)
        state = _run(traced, outputs, [*starts, *(c.start(rows) for c in outputs)], limit, go)
    else:
        state = _run_growing(traced, outputs, [*starts, *(c.start(0) for c in outputs)], limit, go)
    stores = state[len(starts) :]
    stacked = [output.stacked(store, state[0], rows) for output, store in zip(outputs, stores)]
    finals, count = traced.finals(initial, state[1 : len(starts)]), len(traced.trip.collected)
    for n, stack in zip(appended, stacked[count:]):
        finals[n] = rows_of(stack)
    return finals, stacked[:count]


def _without_appends(
    traced: TracedBody, initial: Sequence[Value]
) -> tuple[TracedBody, dict[int, "_ScanOutput"]]:
    """Takes out each carried sequence that starts empty, gains one row a trip and is not read."""
    scope, trip, appended = traced.scope, traced.trip, {}
    uses = Counter([*trip.carried, *trip.collected, *(v for n in scope.nodes for v in n.uses())])
    appends = {node.output: node for node in scope.nodes if node.op == Builtin("insert")}
    for n, param in zip(traced.varying, scope.params[1:]):
        node = appends.get(trip.carried[n])
        if node is None or len(node.inputs) != 2 or node.inputs[0] is not param:
            continue
        output = _ScanOutput(node.inputs[1], traced)
        starts_empty = isinstance(initial[n].type, EmptySequenceType)
        if starts_empty and uses[param] == uses[node.output] == 1 and output.row is not None:
            appended[n] = output
            scope.nodes.remove(node)
            scope.params.remove(param)
    return replace(traced, varying=[n for n in traced.varying if n not in appended]), appended


def _after_one_trip(
    body: Body, initial: Sequence[Value], limit: Value | None, peeled: int
) -> tuple[list[Value], list[Value]]:
    first = body(constant(0, I64), list(initial))
    finals, rest = _collect(
        lambda trip, carried: body(trip + 1, carried),
        first.carried,
        None if limit is None else limit - 1,
        first.go,
        peeled + 1,
    )
    return finals, [
        unsqueeze(row, [0]) if rows.shape[0] == 0 else concat([unsqueeze(row, [0]), rows], 0)
        for row, rows in zip(first.collected, rest)
    ]


class _ScanOutput:
    """A collected value. Its store is a `[capacity, size]` buffer; with no `row`, a sequence."""

    def __init__(self, value: Value, traced: TracedBody) -> None:
        self.value = value
        shape = [substitute(size, traced.scope.equalities) for size in value.tensor.shape]
        self.sizes = tuple(size if traced.joiner.is_outer(size) else None for size in shape)
        fits_buffer = traced.joiner.is_outer(*shape) and not on_host_only(value.dtype)
        self.row: Shape | None = tuple(shape) if fits_buffer else None

    def start(self, capacity: Dim) -> Value:
        if self.row is None:
            return sequence_of([], self.value.dtype)
        return blank([capacity, product(self.row)], self.value.dtype)

    def type_of(self, store: Value) -> Type:
        return SequenceType(self.value.dtype, self.sizes) if self.row is None else store.type

    def grown(self, store: Value, capacity: Dim) -> Value:
        if self.row is None:
            return store
        return tabulate([capacity, product(self.row)], lambda i: padded(store, i, 0))

    def added(self, store: Value, trip: Value) -> Value:
        if self.row is None:
            return inserted(store, self.value)
        return scatter(store, reshape(trip, [1]), reshape(self.value, [1, product(self.row)]))

    def stacked(self, store: Value, trips: Value, rows: Dim | None) -> Value:
        if self.row is None:
            joined = partial(concatenated, store, 0, new_axis=True)
            return if_else(trips > 0, lambda: [joined()], lambda: [self.nothing()])[0]
        if rows is None:
            rows = larger(dims(trips)[0], 0)
            store = narrow(store, 0, 0, rows)
        return reshape(store, [rows, *self.row])

    def nothing(self) -> Value:
        return blank([0, *(0 if size is None else size for size in self.sizes)], self.value.dtype)


def _run(
    traced: TracedBody,
    outputs: Sequence[_ScanOutput],
    state: Sequence[Value],
    limit: Value | None,
    go: Value | None,
) -> list[Value]:
    """`state` has the body's arguments, the stores, and perhaps a bool for the body's last `go`."""
    extras = state[len(traced.scope.params) :]
    types = [output.type_of(store) for output, store in zip(outputs, extras)]
    last_go = [constant(True) if traced.trip.go is None else traced.trip.go]
    last_go *= len(extras) - len(outputs)

    def update(stores: list[Value]) -> list[Value]:
        trip = traced.scope.params[0]
        return [*(output.added(store, trip) for output, store in zip(outputs, stores)), *last_go]

    return emit_loop(
        traced, state, limit, go, types + [TensorType(BOOL, ())] * len(last_go), update
    )


def _run_growing(
    traced: TracedBody,
    outputs: Sequence[_ScanOutput],
    state: Sequence[Value],
    limit: Value | None,
    go: Value | None,
) -> list[Value]:
    count = len(traced.scope.params)

    def fill(_: Value, carried: list[Value]) -> Trip:
        stores = list(zip(outputs, carried[count:]))
        used = next(store.shape[0] for output, store in stores if output.row is not None)
        capacity = 2 * used + _FIRST_CAPACITY
        room = from_dims([capacity], shape=())
        grown = [output.grown(store, capacity) for output, store in stores]
        *after, last_go = _run(
            traced,
            outputs,
            [*carried[:count], *grown, constant(True)],
            room if limit is None else minimum(room, limit),
            None,
        )
        return Trip(after, proceeds(after[0], limit, last_go))

    return repeat(fill, state, None, proceeds(state[0], limit, go))
