"""Quantised products are exact, whether or not they stay in bytes."""

import numpy as np
import pytest

import engine
from devices import get_device
from tests.engine.frontends.onnx.harness import model_of

HAS_BYTE_PRODUCTS = get_device("cpu").target("fp32").byte_products


@pytest.mark.parametrize(
    ("dtype", "k", "b_zero", "stays_bytes"),
    [
        ("uint8", 2052, 0, True),
        ("int8", 8, 0, True),
        ("uint8", 7, 0, False),
        ("uint8", 8, 5, False),
    ],
)
def test_extreme_values(dtype, k, b_zero, stays_bytes):
    rng, info = np.random.default_rng(k), np.iinfo(dtype)
    b = rng.choice([-128, 127], (k, 70)).astype(np.int8)
    b[:, 0], b[:, 1] = -128, 127
    text = f"g ({dtype}[M,{k}] a, {dtype} zero) => (y) {{ y = MatMulInteger(a, b, zero, b_zero) }}"
    weights = {"b": b, "b_zero": np.array(b_zero, np.int8)}
    model = engine.load(model_of(text, weights=weights), device="cpu")
    for rows, zero in [(1, info.min), (19, info.max), (300, 3)]:
        a = rng.choice([info.min, info.max], (rows, k)).astype(dtype)
        a[0] = info.max
        (got,) = model.run({"a": a, "zero": np.array(zero, dtype)})
        np.testing.assert_array_equal(got, (a.astype(int) - zero) @ (b.astype(int) - b_zero))
    launches = [x for placed in model.executable.code.segments for x in placed.segment.launches]
    (product,) = (x.kernel for x in launches if x.kernel.kind == "matmul")
    wanted = np.uint8 if stays_bytes and HAS_BYTE_PRODUCTS else np.int16
    assert product.buffers[product.body.a.slot] == wanted
