"""What is guessed of sizes: nothing that ordinary inputs break, and no less than kernels need."""

import logging

import numpy as np
import pytest

import engine
from engine.graph.primitives import Check
from tests.engine.frontends.onnx.harness import (
    Interpreted,
    assert_same,
    check,
    f32,
    i64,
    model_of,
    normal,
    oracle,
)

WEIGHTS = {"zero": i64([0]), "end": i64([2**62]), "twenty": i64([20]), "small": i64(20)}
WEIGHTS |= {"one": i64(1), "short": normal(20), "long": normal(512), "first": i64(0)}
LENGTHS = {
    "a shape": "n = Shape(x)",
    "data": "p = NonZero(x)  n = Shape <start = 1> (p)",
    "data and more": "p = NonZero(x)  s = Shape <start = 1> (p)  n = Add(s, twenty)",
    "an input": "n = Identity(count)",
}
USES = {
    "head of a short table": "y = Slice(short, zero, n)",
    "head of a long table": "y = Slice(long, zero, n)",
    "head of another input": "y = Slice(z, zero, n)",
    "rest": "y = Slice(long, n, end)",
    "tail": "m = Neg(n)  y = Slice(long, m, end)",
    "from a fixed start": "y = Slice(long, twenty, n)",
    "range down to a limit": "k = Gather(n, first)  y = Range(k, small, one)",
    "range from a start": "k = Gather(n, first)  y = Range(small, k, one)",
}


def frozen(text, **settings):
    model = model_of(text, weights=WEIGHTS)
    return engine.load(model, **{"device": "cpu", "compile_after_load": False} | settings)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("length", LENGTHS)
def test_no_guess_fails_on_ordinary_sizes(length, use):
    text = f"g (float[N] x, float[M] z, int64[1] count) => (y) {{ {LENGTHS[length]} {USES[use]} }}"
    model, wanted = Interpreted(text, weights=WEIGHTS), oracle(text, weights=WEIGHTS)
    for n in (1, 7, 100, 700):
        feed = {"x": normal(n), "z": normal(50), "count": i64([n])}
        assert_same(model(feed), wanted(feed))
    assert len(model.modules) == 1


@pytest.mark.parametrize(
    "body",
    [
        "t = Slice(long, zero, n)  y = Add(x, t)",
        "s = Shape(z)  e = Add(s, n)  t = Slice(long, s, e)  y = Add(x, t)",
        "t = Slice(long, zero, n)  y = Reshape(t, n)",
        "m = Neg(n)  t = Slice(long, m, end)  y = Add(x, t)",
    ],
)
def test_a_slice_that_must_fit_is_taken_to(body):
    text = f"g (float[N] x, float[M] z) => (y, t) {{ n = Shape(x)  {body} }}"
    model = frozen(text)
    feed = {"x": normal(9), "z": normal(4)}
    assert_same(model.run(feed), oracle(text, weights=WEIGHTS)(feed))
    (function,) = model.executable.code.functions
    assert str(function.result_types[0]) == "float32[N]"
    assert not any("min" in str(k) or "max" in str(k) for k in model.executable.code.kernels(0))
    with pytest.raises(engine.ShapeError):
        frozen(text, compile_after_load=True).run(feed | {"x": normal(600)})


CAST = "s = Shape(x)  t = Cast <to = 6> (s)"


@pytest.mark.parametrize(
    ("body", "size"),
    [
        (f"{CAST}  p = Mul(t, t)  y = Cast <to = 7> (p)", 70_000),
        (f"{CAST}  p = Add(t, t)  y = Less(p, t)", 2**30),
        (f"{CAST}  p = Neg(t)  q = Sub(p, t)  y = Cast <to = 7> (q)", 2**30 + 1),
        (f"{CAST}  y = Cast <to = 7> (t)", 2**32 + 3),
        (f"{CAST}  p = Mul(t, t)  q = Cast <to = 7> (p)  y = Slice(x, zero, q)", 2**16),
        ("s = Shape(x)  p = Mul(s, s)  q = Mul(p, p)  y = Div(q, s)", 70_000),
        ("s = Shape(x)  p = Add(s, most)  y = Min(p, s)", 5),
        ("s = Shape(x)  c = Concat <axis = 0> (s, s)  p = ReduceProd(c)  y = Max(p, s)", 2**32),
    ],
)
def test_sizes_wrap_as_their_dtype_does(body, size):
    text = f"g (uint8[n, e] x) => (y) {{ {body.replace('Shape(x)', 'Shape <end = 1> (x)')} }}"
    feeds = [{"x": np.zeros((n, 0), np.uint8)} for n in (3, size, 4)]
    if "ReduceProd" in body:  # ONNX Runtime's saturates.
        check(text, feeds[1], want=[i64([size])])
    else:
        check(text, feeds, weights={"most": i64([2**63 - 1]), "zero": i64([0])})


def test_a_size_that_is_data_wraps():
    text = "g (int64[1] n) => (y) <int64 four = {4}> { p = Mul(n, four)  y = ConstantOfShape(p) }"
    check(text, [{"n": i64([n])} for n in (2, 2**62 + 1)])


def test_sizes_that_cannot_wrap_have_no_guard():
    text = "g (float[N] x) => (y) { s = Shape(x)  t = Add(s, s)  y = ConstantOfShape(t) }"
    assert Interpreted(text).count(Check) == 0


ADD = "g (float[N] a, float[M] b) => (y) { y = Add(a, b) }"
EVEN, UNEVEN = ({"a": f32([1, 2]), "b": f32(b)} for b in ([3, 4], [3]))


def test_each_variant_is_logged_with_the_guard_that_failed(caplog, tmp_path):
    with caplog.at_level(logging.INFO, "engine"):
        model = frozen(ADD, cache_dir=tmp_path, compile_after_load=True)
        for feed in (EVEN, UNEVEN, UNEVEN, EVEN):
            model.run(feed)
    first, second = caplog.messages
    assert "the first for the model" in first
    assert all(part in second for part in ('node "y" (Add) assumed', "N is 2", "M is 1"))


def test_compiling_after_the_load_can_be_an_error(tmp_path, device):
    model = frozen(ADD, cache_dir=tmp_path, device=device)
    with pytest.raises(engine.RunError, match=r'compile_after_load is off.*node "y".*M is 1'):
        model.run(UNEVEN)
    assert_same(model.run(EVEN), [f32([4, 6])])
    frozen(ADD, cache_dir=tmp_path, device=device, compile_after_load=True).run(UNEVEN)
    assert_same(frozen(ADD, cache_dir=tmp_path, device=device).run(UNEVEN), [f32([4, 5])])


def test_a_new_rank_or_stream_is_compiling_too(tmp_path):
    with pytest.raises(engine.RunError, match=r"inputs of the ranks \[1\]"):
        frozen("g (float[] x) => (y) { y = Neg(x) }", cache_dir=tmp_path)(x=[1])
    with pytest.raises(engine.RunError, match="a stream"):
        frozen(ADD, cache_dir=tmp_path).stream({"y": "a"})
