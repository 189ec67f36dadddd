"""The VM's dispatch: pytest bench/test_vm.py

The tensors are tiny, so the time is the machine's own. Each program but the first repeats its
operation 1,000 times, so a millisecond in the table is a microsecond for each.
"""

import numpy as np
import pytest

import engine

COUNT = 1000
X = np.zeros(4, np.float32)

b = engine.Builder()
number, vector = b.tensor("int64"), b.tensor("float32", 4)
nil, cons = b.data("List", Nil=[], Cons=[vector, "List"])


@b.function(vector)
def main(x):
    return x + 1


@b.function(number, vector)
def trips(n, x):
    return b.loop(lambda _, total: total + 1, x, trips=n)


@b.function(number, vector)
def appends(n, x):
    def step(_, total, items):
        return total + 1, b.op("SequenceInsert", items, total)

    return b.loop(step, [x, b.op("SequenceConstruct", x)], trips=n)


@b.function(number, vector, returns=vector)
def tail_calls(n, x):
    return b.if_(n > 0, lambda: tail_calls(n - 1, x + 1), lambda: x)


@b.function(number, vector, returns=vector)
def calls(n, x):
    return b.if_(n > 0, lambda: calls(n - 1, x) + 1, lambda: x)


@b.function(number, vector)
def closure_calls(n, x):
    closure = b.closure(main)
    return b.loop(lambda _, total: b.call(closure, total, returns=vector), x, trips=n)


@b.function("List", vector, returns=vector)
def matches(items, x):
    return b.match(items, {nil: lambda: x, cons: lambda item, rest: matches(rest, x + item)})


def machine(**settings):
    return engine.VirtualMachine(engine.compile(b.module(), device="cpu", threads=1, **settings))


def test_one_call(benchmark):
    assert benchmark(machine().model.run, {"x": X})[0][0] == 1


@pytest.mark.parametrize("runner", ["native", "bytecode"])
def test_trips(benchmark, runner):
    vm = machine(plan_memory=runner == "native")
    assert benchmark(vm.invoke, "trips", COUNT, X)[0][0] == COUNT


@pytest.mark.parametrize("function", ["appends", "tail_calls", "calls", "closure_calls"])
def test_dispatch(benchmark, function):
    assert benchmark(machine().invoke, function, COUNT, X)[0][0] == COUNT


def test_matches(benchmark):
    items = nil()
    for _ in range(COUNT):
        items = cons(X + 1, items)
    assert benchmark(machine().invoke, "matches", items, X)[0][0] == COUNT
