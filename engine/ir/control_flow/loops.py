"""Traces loops. A body is traced again, with looser types, until its results fit its parameters."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from devices.kernel.dtypes import I64
from engine.graph.control import If, Loop
from engine.graph.nodes import Block, Node
from engine.graph.primitives import Check
from engine.graph.types import TensorType, Type
from engine.graph.value import Value
from engine.ir.control_flow.join_types import Incoming, RanksDiffer, TypeJoin
from engine.ir.sizes import assume, constant, invalid, unsupported
from engine.ir.tracer import LoopTraceCache, Scope, tracer

#: The most times that a body may be traced, counting those that the loops around it cause.
MOST_TRACINGS = 256


@dataclass(frozen=True)
class Trip:
    """What a body gives: the next carried values, whether to go on, and values to collect."""

    carried: Sequence[Value]
    go: Value | None = None
    collected: Sequence[Value] = ()


#: Is given the number of the trip, as an int64 scalar, and the carried values.
Body = Callable[[Value, list[Value]], Trip]


@dataclass(frozen=True)
class TracedBody:
    """The scope's parameters are the counter and then the carried values at `varying`.

    The others never change, so the body uses their first values. If a rank changes from one trip
    to the next, `mismatch` is the error, and no loop can be made.
    """

    scope: Scope
    trip: Trip
    varying: list[int]
    joiner: TypeJoin
    mismatch: RanksDiffer | None = None

    def finals(self, initial: Sequence[Value], changed: Sequence[Value]) -> list[Value]:
        found = dict(zip(self.varying, changed, strict=True))
        return [found.get(n, value) for n, value in enumerate(initial)]


def repeat(
    body: Body, initial: Sequence[Value], limit: Value | None = None, go: Value | None = None
) -> list[Value]:
    """The carried values after at most `limit` trips, or none unless `go`. Both are scalars."""
    traced = trace_body(body, initial)
    if traced.mismatch:
        raise traced.mismatch
    hoist_guards(traced)
    starts = [constant(0, I64), *(initial[n] for n in traced.varying)]
    _, *changed = emit_loop(traced, starts, limit, go)
    return traced.finals(initial, changed)


def trace_body(body: Body, initial: Sequence[Value]) -> TracedBody:
    state = tracer()
    state.loops.append(state.loops[-1].next_inside(state.site))
    try:
        return _trace_to_fixed_point(body, initial, state.loops[-1])
    finally:
        state.loops.pop()


def _trace_to_fixed_point(
    body: Body, initial: Sequence[Value], cache: LoopTraceCache
) -> TracedBody:
    state, joiner = tracer(), TypeJoin()
    outer = state.scopes[-1].equalities
    types = _first_types(initial, cache, joiner)
    unchanged: set[int] = set()
    while cache.tracings < MOST_TRACINGS:
        cache.tracings += 1
        cache.turns.clear()
        counter, params = Value(TensorType(I64, ())), {n: Value(t) for n, t in types.items()}
        first = [constant(0, I64), *(initial[n] for n in params)]
        given = [params.get(n, value) for n, value in enumerate(initial)]
        with state.scope([counter, *params.values()], first) as scope:
            trip = body(counter, list(given))
        if len(trip.carried) != len(initial):
            raise invalid(f"a loop carries {len(initial)} values, and gives {len(trip.carried)}")
        traced = TracedBody(scope, trip, list(params), joiner)
        unchanged.update(n for n, param in params.items() if trip.carried[n] is param)
        try:
            joined = {
                n: joiner.join([Incoming(old.type, outer), Incoming(new.type, scope.equalities)])
                for n, (old, new) in enumerate(zip(given, trip.carried))
                if new is not old and n not in unchanged
            }
        except RanksDiffer as mismatch:
            return replace(traced, mismatch=mismatch)
        before, after = ({n: joiner.erased(t) for n, t in ts.items()} for ts in (types, joined))
        if before == after:
            cache.types = types
            tensors = [(n, t.shape) for n, t in types.items() if isinstance(t, TensorType)]
            cache.loose = {
                (n, axis)
                for n, shape in tensors
                for axis, size in enumerate(shape)
                if not joiner.is_outer(size)
            }
            return traced
        types = joined
    raise unsupported(f"the types in nested loops do not settle in {MOST_TRACINGS} tracings")


def _first_types(
    initial: Sequence[Value], cache: LoopTraceCache, joiner: TypeJoin
) -> dict[int, Type]:
    """As loose as they ended last time. Otherwise each level of a nest would double the work."""
    types = {n: value.type for n, value in enumerate(initial)}
    if cache.types is None:
        return types
    types = {n: first for n, first in types.items() if n in cache.types}
    for n, first in types.items():
        last = cache.types[n]
        if isinstance(first, TensorType) and isinstance(last, TensorType):
            sizes = enumerate(first.shape)
            shape = (tracer().symbol() if (n, axis) in cache.loose else dim for axis, dim in sizes)
            types[n] = TensorType(first.dtype, tuple(shape))
        else:
            with suppress(RanksDiffer):
                types[n] = joiner.join([Incoming(first, {}), Incoming(last, {})])
    return types


def emit_loop(
    traced: TracedBody,
    starts: Sequence[Value],
    limit: Value | None,
    go: Value | None,
    extra_types: Sequence[Type] = (),
    update: Callable[[list[Value]], list[Value]] = list,
) -> list[Value]:
    """Adds the loop, and returns the last values of the body's parameters.

    It may carry more values, after those: `update` gives their next ones at the end of each trip.
    """
    state, old, trip = tracer(), traced.scope, traced.trip
    extras = list(map(Value, extra_types))
    entry = proceeds(starts[0], limit, go)
    with state.scope([*old.params, *extras]) as scope:
        scope.nodes += old.nodes
        scope.inherit(old)
        updated = update(extras)
        counter = old.params[0] + 1
        carried = [trip.carried[n] for n in traced.varying]
        block = scope.close([proceeds(counter, limit, trip.go), counter, *carried, *updated])
    types = [traced.joiner.join([Incoming(param.type, {})]) for param in old.params]
    return list(state.emit(Loop(), [entry, *starts], [*types, *extra_types], [block]))


def proceeds(counter: Value, limit: Value | None, go: Value | None) -> Value:
    """Whether the trip with this number runs."""
    if limit is None:
        return constant(True) if go is None else go
    return counter < limit if go is None or is_true(go) else (counter < limit) & go


def is_true(go: Value | None) -> bool:
    return go is None or (go.known and bool(go.array()))


def hoist_guards(traced: TracedBody) -> None:
    """Assumes before the loop what its body checks, if that leaves only kernels and branches.

    A device can then run the whole loop. Should a guard fail, the next variant keeps it inside.
    """
    scope, joiner = traced.scope, traced.joiner
    nodes = list(scope.close([]).walk())
    checks = [node.op for node in nodes if isinstance(node.op, Check)]
    if not all(node.op.computes or isinstance(node.op, Check | If | Loop) for node in nodes):
        return
    conditions = [check.condition for check in checks]
    if checks and joiner.is_outer(*conditions) and all(map(assume, conditions)):
        scope.nodes[:] = _without_checks(scope.nodes)


def _without_checks(nodes: Sequence[Node]) -> tuple[Node, ...]:
    def cleared(block: Block) -> Block:
        return replace(block, nodes=_without_checks(block.nodes))

    return tuple(
        replace(node, blocks=tuple(map(cleared, node.blocks))) if node.blocks else node
        for node in nodes
        if not isinstance(node.op, Check)
    )
