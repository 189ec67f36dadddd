"""Traces loops. A body is traced again, with looser types, until its results fit its parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from devices.kernel.dtypes import I64
from engine.graph.control import If, Loop
from engine.graph.nodes import Block, Node
from engine.graph.primitives import Check
from engine.graph.types import TensorType, Type
from engine.graph.value import Value
from engine.ir.joins import Arrival, Border, RanksDiffer
from engine.ir.sizes import assume, constant, invalid, unsupported
from engine.ir.tracer import Scope, tracer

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
    border: Border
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
    state, border = tracer(), Border()
    outer = state.scopes[-1].equalities
    types = {n: value.type for n, value in enumerate(initial)}
    attempt = 1
    while attempt * math.prod(scope.attempt for scope in state.scopes) <= MOST_TRACINGS:
        counter, params = Value(TensorType(I64, ())), {n: Value(t) for n, t in types.items()}
        first = [constant(0, I64), *(initial[n] for n in params)]
        with state.scope([counter, *params.values()], first) as scope:
            scope.attempt = attempt
            trip = body(counter, [params.get(n, value) for n, value in enumerate(initial)])
        if len(trip.carried) != len(initial):
            raise invalid(f"a loop carries {len(initial)} values, and gives {len(trip.carried)}")
        traced = TracedBody(scope, trip, list(params), border)
        try:
            joined = {
                n: border.join([Arrival(t, outer), Arrival(trip.carried[n].type, scope.equalities)])
                for n, t in types.items()
                if trip.carried[n] is not params[n]
            }
        except RanksDiffer as mismatch:
            return replace(traced, mismatch=mismatch)
        if list(map(border.erased, joined.values())) == list(map(border.erased, types.values())):
            return traced
        types, attempt = joined, attempt + 1
    raise unsupported(f"the types in nested loops do not settle in {MOST_TRACINGS} tracings")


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
        scope.facts, scope.equalities = set(old.facts), dict(old.equalities)
        updated = update(extras)
        counter = old.params[0] + 1
        carried = [trip.carried[n] for n in traced.varying]
        block = scope.close([proceeds(counter, limit, trip.go), counter, *carried, *updated])
    types = [traced.border.join([Arrival(param.type, {})]) for param in old.params]
    return list(state.emit(Loop(), [entry, *starts], [*types, *extra_types], [block]))


def proceeds(counter: Value, limit: Value | None, go: Value | None) -> Value:
    """Whether the trip with this number runs."""
    if limit is None:
        return constant(True) if go is None else go
    return counter < limit if is_true(go) else (counter < limit) & go  # type: ignore[operator]


def is_true(go: Value | None) -> bool:
    return go is None or (go.known and bool(go.array()))


def hoist_guards(traced: TracedBody) -> None:
    """Assumes before the loop what its body checks, if that leaves only kernels and branches.

    A device can then run the whole loop. Should a guard fail, the next variant keeps it inside.
    """
    scope, border = traced.scope, traced.border
    nodes = list(scope.close([]).walk())
    checks = [node.op for node in nodes if isinstance(node.op, Check)]
    if not all(node.op.computes or isinstance(node.op, Check | If | Loop) for node in nodes):
        return
    conditions = [check.condition for check in checks]
    if checks and border.is_outer(*conditions) and all(map(assume, conditions)):
        scope.nodes[:] = _without_checks(scope.nodes)


def _without_checks(nodes: Sequence[Node]) -> tuple[Node, ...]:
    def cleared(block: Block) -> Block:
        return replace(block, nodes=_without_checks(block.nodes))

    return tuple(
        replace(node, blocks=tuple(map(cleared, node.blocks))) if node.blocks else node
        for node in nodes
        if not isinstance(node.op, Check)
    )
