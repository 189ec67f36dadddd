"""Small modules that between them need every instruction. Each comes with calls to make."""

import numpy as np

import engine
from engine import ir
from tests.engine.frontends.onnx.harness import f32, i64, normal

tensor = engine.Builder.tensor
COUNT, PAIR, VECTOR = tensor("int64"), tensor("float32", 2), tensor("float32", "n")


@ir.host_function("tests.distinct")
def distinct(x):
    return np.unique(x)


def recursion():
    b = engine.Builder()

    @b.function(COUNT, PAIR, returns=PAIR)
    def even(n, x):
        return b.if_(n > 0, lambda: odd(n - 1, x + 1), lambda: x)

    @b.function(COUNT, PAIR, returns=PAIR)
    def odd(n, x):
        return b.if_(n > 0, lambda: even(n - 1, x + 1), lambda: -x)

    @b.function(COUNT, PAIR, returns=PAIR)
    def nested(n, x):
        return b.if_(n > 0, lambda: nested(n - 1, x) + 1, lambda: x)

    return b, [(name, n, f32([1, 2])) for name in ("even", "nested") for n in (0, 3, 6)]


def closures():
    b = engine.Builder()

    @b.function(PAIR, PAIR, PAIR)
    def affine(scale, shift, x):
        return scale * x + shift

    @b.function("closure", PAIR)
    def twice(f, x):
        return b.call(f, b.call(f, x, returns=PAIR), returns=PAIR)

    @b.function(PAIR, PAIR)
    def main(x, y):
        return twice(b.closure(b.closure(affine, f32([2, 3])), y), x)

    x, y = f32([1, 2]), f32([3, 5])
    return b, [("main", x, y), ("twice", b.closure(affine, x, y), x), ("twice", np.square, y)]


def data_types():
    b = engine.Builder()
    nil, cons = b.data("List", Nil=[], Cons=[PAIR, "List"])

    @b.function("List", PAIR, returns=PAIR)
    def fold(items, total):
        return b.match(items, {nil: lambda: total, cons: lambda x, rest: fold(rest, total * x + 1)})

    @b.function(PAIR, "List")
    def main(x, rest):
        return fold(cons(x + 1, cons(x, rest)), x)

    return b, [("main", f32([1, 2]), rest) for rest in (nil(), cons([3, 4], nil()))]


def switches():
    b = engine.Builder()

    @b.function(COUNT, VECTOR)
    def main(index, x):
        cases = [
            lambda: x,
            lambda: ir.concat([x, x], 0),
            lambda: b.fail("no such mode"),
            lambda: -x,
        ]
        return b.switch(index, cases)

    return b, [("main", index, normal(3)) for index in (0, 1, 3, -1, -3, -4)]


def sizes():
    b = engine.Builder()

    @b.function(COUNT, VECTOR)
    def main(rows, x):
        (count,) = ir.dims(rows)
        values = ir.call_host("tests.distinct", [x], [ir.TensorType(x.dtype, (ir.size(),))])[0]
        return ir.reshape(x, [count, x.size // count]), values + 1

    @b.function(tensor(str, "n"))
    def greet(names):
        return ir.concat([names, b.constant(["all"])], 0)

    return b, [("main", 2, f32([3, 1, 3, 2])), ("main", 1, f32([5])), ("greet", ["a", "b"])]


def updates():
    b = engine.Builder()
    table = tensor("float32", "n", 2)

    @b.function(table, COUNT, returns=table)
    def mark(rows, n):
        def more():
            return mark(ir.scatter(rows, ir.reshape(n - 1, [1]), b.constant(f32([[1, 2]]))), n - 1)

        return b.if_(n > 0, more, lambda: rows)

    @b.function(table, COUNT)
    def main(rows, n):
        doubled = rows * 2
        return mark(doubled, n), doubled, mark(rows, 1)

    @b.function(b.sequence(PAIR), PAIR, COUNT)
    def extend(items, x, n):
        return b.loop(lambda i, s: b.op("SequenceInsert", s, x + 1, 0), items, trips=n), items

    return b, [("main", normal(4, 2), 3), ("extend", [normal(2)], f32([1, 2]), i64(2))]


PROGRAMS = [recursion, closures, data_types, switches, sizes, updates]
