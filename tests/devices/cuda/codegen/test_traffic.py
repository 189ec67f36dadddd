"""Narrow numbers stay narrow on the GPU: in what it holds, what it moves, and its products."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import engine
from tests.cuda_emulator.measuring import measure
from tests.engine.frontends.onnx.harness import model_of, normal
from tests.engine.passes.weights import samples

WIDTH, HEADS, PATCH, SIDE = 128, 2, 4, 24
_LAYER = """
    a@ = LayerNormalization(x@, gain, shift)
    q@ = MatMul(a@, wq@)   k@ = MatMul(a@, wk@)   v@ = MatMul(a@, wv@)
    m@ = Attention <q_num_heads = HEADS, kv_num_heads = HEADS> (q@, k@, v@)
    o@ = MatMul(m@, wo@)   p@ = Add(o@, bias)   r@ = Add(p@, x@)
    b@ = LayerNormalization(r@, gain, shift)
    u@ = MatMul(b@, wu@)   g@ = Gelu(u@)   d@ = MatMul(g@, wd@)   x# = Add(d@, r@)
""".replace("HEADS", str(HEADS))


def vit(dtype, layers=3):
    """A small vision transformer that works in `dtype`, with float32 at its ports."""
    shapes = {"patches": (WIDTH, 3, PATCH, PATCH), "bias": (WIDTH,), "shift": (WIDTH,)}
    for n in range(layers):
        shapes |= {f"w{name}{n}": (WIDTH, WIDTH) for name in "qkvo"}
        shapes |= {f"wu{n}": (WIDTH, 4 * WIDTH), f"wd{n}": (4 * WIDTH, WIDTH)}
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    weights = {name: w.astype(dtype) for name, w in (weights | {"gain": np.ones(WIDTH)}).items()}
    body = "".join(_LAYER.replace("@", str(n)).replace("#", str(n + 1)) for n in range(layers))
    text = f"""g (float[N,3,{SIDE},{SIDE}] image) => (y)
            <int64[3] flat = {{0, {WIDTH}, -1}}, int64 first = {{0}}> {{
        own = Cast <to = {helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}> (image)
        c = Conv <strides = [{PATCH}, {PATCH}]> (own, patches)
        f = Reshape(c, flat)   x0 = Transpose <perm = [0, 2, 1]> (f)
        {body}
        last = LayerNormalization(x{layers}, gain, shift)
        token = Gather <axis = 1> (last, first)   y = Cast <to = 1> (token)
    }}"""
    return model_of(text, 23, weights)


FEED = {"image": normal(2, 3, SIDE, SIDE)}


@pytest.fixture(scope="module")
def in_float32():
    return measure(vit("float32"), FEED)


def test_float32_stays_off_tensor_cores(in_float32):
    assert in_float32.counts["tensor_operations"] == 0 == in_float32.tensor_share
    (wanted,) = engine.load(vit("float32"), executor="interpreter").run(FEED)
    np.testing.assert_allclose(in_float32.outputs[0], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [("float16", "fp32", 5e-3), ("float32", "fp16", 5e-3), (ml_dtypes.bfloat16, "fp32", 4e-2)],
)
def test_halves_move_half_the_bytes_and_use_tensor_cores(in_float32, dtype, precision, tolerance):
    got = measure(vit(dtype), FEED, precision=precision)
    assert got.counts["bytes_moved"] <= 0.55 * in_float32.counts["bytes_moved"]
    assert got.held <= 0.51 * in_float32.held and got.tensor_share > 0.95
    (y,), (wanted,) = got.outputs, in_float32.outputs
    assert np.linalg.norm(y - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("level", [0, 4])
def test_int4_weights_are_held_and_read_as_the_file_has_them(level):
    sample = samples.n_bits(512, 256, zeros="packed", level=level)
    text = f"g (float[M,512] x) => (y) {{ {sample.nodes} }}"
    got = measure(model_of(text, 21, sample.weights), {"x": normal(2, 512)})
    stored = sum(part.nbytes for part in sample.weights.values())
    assert stored <= got.held <= 1.2 * stored
    assert stored <= got.counts["bytes_moved"] <= 1.2 * stored
