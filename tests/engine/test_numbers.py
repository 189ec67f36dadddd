"""Denormal numbers, and the series of seeded random operators, through whole models."""

import numpy as np
import pytest

import engine
from tests.engine.samples import normal, proto

TINY = np.float32(1e-40)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("p = Softmax(x)  y = Log(p)", lambda x: x - np.log(np.exp(x).sum())),
        ("p = Exp(x)  y = Sqrt(p)", lambda x: np.exp(x / 2)),
        ("p = Relu(x)  q = Add(p, e)  y = Log(q)", lambda x: np.log(x.clip(0) + TINY)),
        ("p = Exp(x)  m = ReduceMin(p)  y = Log(m)", lambda x: x.min(keepdims=True)),
        ("p = Mul(x, e)  s = ReduceSum(p)  y = Div(s, e)", lambda x: x.sum(keepdims=True)),
        ("p = Mul(x, e)  s = CumSum(p, z)  y = Div(s, e)", np.cumsum),
        ("p = Mul(x, e)  y = Sign(p)", np.sign),
    ],
)
@pytest.mark.parametrize("length", [3, 3000])
def test_elementwise_work_and_reductions_keep_denormals(device, nodes, expected, length):
    x = np.resize(np.float32([0, -90, -50]), length)
    model = proto(f"g (float[n] x) => (y) {{ {nodes} }}", {"e": TINY, "z": np.int64(0)})
    got = engine.load(model, device=device)(x=x)["y"]
    np.testing.assert_allclose(got, expected(x.astype(float)), 1e-3)


def test_a_run_keeps_them_on_a_thread_that_flushes_and_restores_its_mode():
    import torch

    model = engine.load(proto("g (float[n] x) => (y) { y = Mul(x, x) }"), device="cpu")
    x = np.float32([1e-20])
    model(x=x)
    assert torch.set_flush_denormal(True)
    try:
        got, flushed = model(x=x)["y"], x * x
    finally:
        torch.set_flush_denormal(False)
    assert got == x * x != flushed


PRODUCTS = {
    "one row": ("p = MatMul(x, w)", (1, 256), (256, 256)),
    "rows": ("p = MatMul(x, w)", (50, 256), (256, 256)),
    "Winograd": ("p = Conv <pads = [1,1,1,1]> (x, w)", (1, 64, 28, 28), (64, 64, 3, 3)),
    "attention": ("s = MatMul(x, t)  a = Softmax(s)  p = MatMul(a, x)", (2, 32, 32), (1,)),
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("weights", ["stored", "int8", "int4"])
@pytest.mark.parametrize("fill", [0, TINY])
def test_so_does_the_epilogue_of_a_product(product, weights, fill):
    nodes, shape, weight = PRODUCTS[product]
    text = f"""g (float{list(shape)} x) => (y) {{
        t = Transpose <perm = {[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]}> (x)
        {nodes}  r = Mul(p, z)  q = Add(r, e)  y = Log(q) }}"""
    constants = {"w": normal(*weight), "e": TINY, "z": np.float32(1e-20)}
    model = engine.load(proto(text, constants), device="cpu", weights=weights)
    np.testing.assert_allclose(model(x=np.full(shape, fill, "f"))["y"], np.log(TINY), 1e-5)


DRAWS = [
    "y = RandomUniformLike <seed = 1.0> (x)",
    "y = RandomNormal <seed = 0.0, shape = [40]> ()",
    "y = Bernoulli <seed = 1.0> (x)",
    "y = Multinomial <seed = 1.0, sample_size = 40> (x)",
    "t = Constant <value = bool {1}> ()  y = Dropout <seed = 1> (x, , t)",
]
HALVES = np.full((1, 40), 0.5, np.float32)


def series(model, calls=3, **feed):
    return [model(**feed)["y"].tobytes() for _ in range(calls)]


@pytest.mark.parametrize("nodes", DRAWS)
def test_a_seed_gives_a_series_that_each_load_repeats(nodes):
    model = proto(f"g (float[1,40] x) => (y) {{ {nodes} }}")
    first, second = (series(engine.load(model, device="cpu"), x=HALVES) for _ in range(2))
    assert first == second and len(set(first)) == 3


@pytest.mark.parametrize("executor", ["vm", "interpreter"])
def test_each_trip_of_a_loop_draws_anew(device, executor):
    model = proto("""g (int64 n) => (y) <bool go = {1}> {
        y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, float[4] r) {
        d = Identity(c)  r = RandomUniform <seed = 3.0, shape = [4]> () }> }""")
    loaded, again = (engine.load(model, device=device, executor=e) for e in (executor, "vm"))
    drawn = np.concatenate([loaded(n=5)["y"] for _ in range(2)])
    assert len(np.unique(drawn)) == 40
    np.testing.assert_array_equal(drawn[:5], again(n=5)["y"])


def test_a_call_that_fails_or_needs_a_variant_does_not_advance_the_series():
    text = """g (float[1,n] x, int64[1] i, float[m] z) => (y) {
        r = RandomUniformLike <seed = 1.0> (x)  s = Add(r, z)  y = Gather <axis = 1> (s, i) }"""
    plain, troubled = (engine.load(proto(text), device="cpu") for _ in range(2))
    with pytest.raises(engine.RunError):
        troubled(x=HALVES, i=[99], z=[0] * 40)
    assert series(troubled, x=HALVES, i=[3], z=[0]) == series(plain, x=HALVES, i=[3], z=[0] * 40)
