"""float16 values are carried in float32, except where the model depends on their rounding."""

import numpy as np
import pytest

import engine
from tests.engine.frontends.onnx.harness import check, model_of, normal
from tests.engine.passes.weights.samples import launches


def f16(values):
    return np.array(values, np.float16)


NORM = """g (float16[N,2] x) => (y) <int64[1] last = {-1}> {
    p = Mul(x, x)  m = ReduceMean(p, last)  s = Sqrt(m)  y = Div(x, s) }"""


def test_a_norm_that_is_written_out_does_not_overflow(device):
    check(NORM, {"x": f16([[300, -300]])}, want=[f16([[1, -1]])])
    model = engine.load(model_of(NORM), device=device)
    assert model(x=f16([[300, -300]]))["y"].tolist() == [[1, -1]]
    assert len(launches(model)) == 1


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        (
            "w = Cast <to = 1> (x) t = Mul(w, big) h = Cast <to = 10> (t) y = Div(h, h)",
            f16([np.nan]),
        ),
        ("s = Add(x, tiny) y = Equal(s, x)", np.array([True])),
        ("s = Sub(x, tiny) y = Floor(s)", f16([1])),
        ("s = Sub(x, tiny) y = Cast <to = 6> (s)", np.int32([1])),
    ],
)
def test_what_depends_on_rounding_still_rounds(nodes, wanted):
    weights = {"big": np.float32(1e6), "tiny": f16(1e-4)}
    check(f"g (float16[1] x) => (y) {{ {nodes} }}", {"x": f16([1])}, weights=weights, want=[wanted])


@pytest.mark.parametrize(
    "softmax", ["p = Softmax(s)", "w = Cast <to = 1> (s) f = Softmax(w) p = Cast <to = 10> (f)"]
)
def test_casts_do_not_hide_attention(softmax):
    text = f"""g (float16[2,M,16] q, float16[2,16,M] k, float16[2,M,16] v) => (y) {{
        r = MatMul(q, k)  s = Mul(r, scale)  {softmax}  y = MatMul(p, v) }}"""
    feed = {
        "q": f16(normal(2, 9, 16)),
        "k": f16(normal(2, 16, 9)),
        "v": f16(normal(2, 9, 16, seed=1)),
    }
    check(text, feed, weights={"scale": f16(0.25)}, atol=4e-3)
    model = engine.load(model_of(text, weights={"scale": f16(0.25)}), device="cpu")
    assert [launch.kernel.kind for launch in launches(model)] == ["attention"]


@pytest.mark.parametrize("columns", [17, 33])
def test_a_narrow_result_with_a_tail_of_one(columns):
    text = f"g (float16[4,8] a, float16[8,{columns}] b) => (y) {{ y = MatMul(a, b) }}"
    model = engine.load(model_of(text), device="cpu")
    (y,) = model.run({"a": np.ones((4, 8), "f2"), "b": np.ones((8, columns), "f2")})
    assert y.tolist() == [[8] * columns] * 4
