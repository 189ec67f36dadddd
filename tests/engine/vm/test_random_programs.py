"""Seeded nests of loops, branches and scatters, whose buffers the compiler merges and reuses."""

import random

import numpy as np
import pytest

import engine
from engine import ir
from tests.engine.frontends.onnx.harness import assert_same
from tests.engine.vm.harness import INTERPRETED, machine
from tests.engine.vm.programs import COUNT, tensor

SQUARE = tensor("int64", "n", "n")


class Program:
    """All of its tensors have one type, so that any may stand for any other."""

    def __init__(self, seed):
        self.rng, self.b = random.Random(seed), engine.Builder()

        @self.b.function(SQUARE)
        def negated(x):
            return -x

        @self.b.function(COUNT, SQUARE, SQUARE)
        def main(trips, x, y):
            self.trips, self.stacked = trips, []
            x = negated(x) if seed % 2 else x  # With calls, segments update their inputs in place.
            return *self.block([x, y], 3, depth=0), *self.stacked

    def block(self, outer, results, depth):
        values = list(outer)
        for _ in range(self.rng.randint(2 * (depth == 0), 4)):
            kinds = [self.arithmetic, self.scatter, *[self.branch, self.loop] * (depth < 2)]
            values += self.rng.choice(kinds)(values, depth)
        return [self.rng.choice(values[-5:]) for _ in range(results)]

    def arithmetic(self, values, depth):
        x, y = self.rng.choices(values, k=2)
        return [x - (ir.transpose(y, [1, 0]) if self.rng.random() < 0.5 else y * 3)]

    def scatter(self, values, depth):
        x, y = self.rng.choices(values, k=2)
        return [ir.scatter(x, ir.constant([1]), ir.narrow(y, 0, 0, 1), "add")]

    def test(self, values):
        x = self.rng.choice(values)
        return ir.tabulate([], lambda _: ir.equal((x[0, 1] + x[1, 0]) & 2, 0))

    def branch(self, values, depth):
        count = self.rng.randint(1, 3)
        cases = [lambda: self.block(values, count, depth + 1)] * 2
        return listed(self.b.if_(self.test(values), *cases))

    def loop(self, values, depth):
        initial, seed = self.rng.choices(values, k=self.rng.randint(1, 3)), self.rng.random()

        def body(_, *carried):
            self.rng.seed(seed)  # A body may be traced more than once.
            *following, seen = self.block([*values, *carried], len(carried) + 1, depth + 1)
            go = self.test(following) if self.rng.random() < 0.3 else None
            return self.b.next(*following, go=go, collect=[seen] * (depth == 0))

        results = listed(self.b.loop(body, initial, trips=self.trips))
        self.stacked += results[len(initial) :]
        return results[: len(initial)]


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def agree(seed, **settings):
    builder = Program(seed).b
    vm, oracle = machine(builder, **settings), machine(builder, **INTERPRETED)
    rng = np.random.default_rng(seed)
    for trips, size in ((3, 3), (0, 2), (1, 17), (2, 2)):
        x, y = rng.integers(-9, 9, (2, size, size))
        arguments = (trips, x.copy(), y.copy())
        assert_same(vm.invoke("main", *arguments), oracle.invoke("main", trips, x, y))
        assert_same(arguments[1:], (x, y))


@pytest.mark.parametrize("seed", range(25))
def test_on_the_cpu(seed):
    agree(seed, plan_memory=seed % 5 > 0)


@pytest.mark.parametrize("seed", range(2))
def test_on_the_gpu(seed, gpu):
    agree(seed, device=gpu)
