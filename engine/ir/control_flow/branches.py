"""Traces `if`, `switch` and `fail`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from devices.kernel.dtypes import BOOL, I64, is_integer
from engine.graph.control import Fail, If, Switch
from engine.graph.nodes import Block, Op
from engine.graph.types import Type
from engine.graph.value import Value
from engine.ir.control_flow.join_types import Incoming, TypeJoin
from engine.ir.movement import reshape
from engine.ir.sizes import holds, invalid
from engine.ir.tracer import Scope, tracer

#: Traces one block, and returns its results. Those of one that ends with `fail` are ignored.
Case = Callable[[], Sequence[Value]]


def fail(message: str) -> None:
    """Makes the run raise a RunError if it gets here."""
    tracer().emit(Fail(message), [], [])


def has_failed(scope: Scope) -> bool:
    return bool(scope.nodes) and isinstance(scope.nodes[-1].op, Fail)


def close_failed(scope: Scope, types: Sequence[Type]) -> Block:
    """The block of a scope that ends with `fail`, with results that it never reaches."""
    scope.nodes[-1] = replace(scope.nodes[-1], outputs=tuple(map(Value, types)))
    return scope.close(scope.nodes[-1].outputs)


def truth(condition: Value) -> Value:
    """A bool tensor of one element, as a scalar."""
    if condition.dtype != BOOL:
        raise invalid(f"a condition must be a bool, not {condition.type}")
    return reshape(condition, [])


def integer(count: Value) -> Value:
    """An integer tensor of one element, as an int64 scalar."""
    if not is_integer(count.dtype):
        raise invalid(f"expected an integer, got {count.type}")
    return reshape(count, []).cast(I64)


def if_else(condition: Value, then: Case, otherwise: Case) -> list[Value]:
    condition = truth(condition)
    if condition.known:
        return list(then() if condition.array() else otherwise())
    if condition.content is not None:
        (test,) = condition.content
        if holds(test) or holds(1 - test):
            return list(then() if holds(test) else otherwise())
    return _choice(If(), condition, [then, otherwise])


def switch(index: Value, cases: Sequence[Case]) -> list[Value]:
    """A negative index counts from the end."""
    if not cases:
        raise invalid("a switch needs at least one case")
    return _choice(Switch(), integer(index), cases)


def _choice(op: Op, selector: Value, cases: Sequence[Case]) -> list[Value]:
    state, joiner = tracer(), TypeJoin()
    traced = []
    for case in cases:
        with state.scope() as scope:
            traced.append((scope, list(case())))
    returning = [(scope, results) for scope, results in traced if not has_failed(scope)]
    counts = sorted({len(results) for _, results in returning})
    if len(counts) > 1:
        raise invalid(f"one branch has {counts[0]} results, and another has {counts[-1]}")
    incoming = [[Incoming(v.type, scope.equalities) for v in values] for scope, values in returning]
    types = [joiner.join(output) for output in zip(*incoming)]
    blocks = [close_failed(s, types) if has_failed(s) else s.close(values) for s, values in traced]
    return list(state.emit(op, [selector], types, blocks))
