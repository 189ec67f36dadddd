"""Work grows in step with the count of nodes. `python -m bench.chains` times 50,000 of them."""

import cProfile
import pstats
import sys

import numpy as np
import pytest

import engine
from bench.chains import KINDS, chain
from tests.engine.frontends.onnx.harness import check, f32, i64, normal, oracle

#: More nodes than a pass that recursed along the chain could take.
DEEP = 3 * (sys.getrecursionlimit() // 2)


def calls_to_compile(kind, count, cache):
    proto, profile = chain(kind, count), cProfile.Profile()
    profile.runcall(engine.load, proto, device="cpu", cache_dir=cache)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("kind", KINDS)
def test_twice_the_nodes_add_twice_the_work(kind, tmp_path):
    calls_to_compile(kind, 6, tmp_path / "imports")
    counts = (120, 360, 840)
    short, middle, long = (calls_to_compile(kind, n, tmp_path / str(n)) for n in counts)
    assert long - middle < 2.3 * (middle - short)


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_chain_gives_the_right_answer(kind):
    feed = {"x": normal(3, 4)}
    check(chain(kind, DEEP), feed, want=oracle(chain(kind, DEEP))(feed))


def repeated(line, count=DEEP):
    return " ".join(f"t{n + 1} = {line.format(f't{n}')}" for n in range(count))


def test_a_deep_chain_of_constants():
    text = f"""g (float x) => (y) <float t0 = {{0}}, float one = {{1}}> {{
        {repeated("Add({}, one)")} y = Mul(x, t{DEEP}) }}"""
    check(text, {"x": f32(2)}, want=[f32(2 * DEEP)])


def test_a_deep_chain_of_sizes():
    text = f"""g (float[N] x) => (y) <int64 one = {{1}}> {{
        t0 = Shape(x) {repeated("Add({}, one)")} y = ConstantOfShape(t{DEEP}) }}"""
    check(text, {"x": normal(2)}, want=[np.zeros(DEEP + 2, np.float32)])


def test_a_deep_chain_of_sizes_that_are_data():
    text = f"""g (int64[1] t0) => (y) <int64 one = {{1}}> {{
        {repeated("Add({}, one)")} y = ConstantOfShape(t{DEEP}) }}"""
    check(text, {"t0": np.array([2])}, want=[np.zeros(DEEP + 2, np.float32)])


@pytest.mark.parametrize(
    "call",
    [
        "Slice({}, two, last, last)",
        "Slice({}, two, end, last)",
        "Slice({}, last, zero, last, last)",
        'MaxPool <kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER"> ({})',
        "AveragePool <kernel_shape = [3], strides = [2], pads = [1,1], ceil_mode = 1> ({})",
    ],
)
def test_the_formula_of_a_size_does_not_double_with_each_node(call):
    text = f"g (float[1,1,N] t0) => (t40) {{ {repeated(call, 40)} }}"
    weights = {"zero": i64([0]), "two": i64([2]), "last": i64([-1]), "end": i64([2**62])}
    check(text, [{"t0": normal(1, 1, n)} for n in (200, 130)], weights=weights)
