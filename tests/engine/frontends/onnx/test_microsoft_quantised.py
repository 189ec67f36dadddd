"""The quantised and fused operators of com.microsoft, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

from tests.engine.frontends.onnx.harness import EXECUTORS, check, f32, i64, normal, oracle, run


def steps(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def parameters(dtype):
    zeros = {"xz": np.array(100, dtype), "yz": np.array(3, dtype)}
    return zeros | {"xs": f32(0.031), "ys": f32(0.047), "fine": f32(1 / 256)}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "call",
    [
        "QLinearAdd(x, xs, xz, row, ys, yz, ys, xz)",
        "QLinearMul(x, xs, xz, row, fine, yz, ys, xz)",
        "QLinearSigmoid(x, xs, xz, fine, yz)",
        "QLinearLeakyRelu <alpha = 0.2> (x, xs, xz, ys, xz)",
        "QLinearSoftmax <axis = 2, opset = 13> (x, xs, xz, fine, yz)",
        "QLinearSoftmax <axis = 2, opset = 11> (x, xs, xz, fine, yz)",
        "QLinearGlobalAveragePool <channels_last = 1> (x, xs, xz, ys, xz)",
        "QLinearAveragePool <kernel_shape = [2,2], pads = [1,0,1,0]> (x, xs, xz, ys, xz)",
        "QLinearConcat <axis = 1> (ys, xz, x, xs, xz, x, ys, yz)",
        "QLinearWhere(mask, x, xs, xz, row, ys, yz, ys, xz)",
    ],
)
def test_elementwise_results_are_within_one_step(call, dtype):
    text = f"g ({np.dtype(dtype)}[2,3,4,5] x) => (y) {{ y = com.microsoft.{call} }}"
    weights = parameters(dtype) | {"row": steps(5, dtype=dtype), "mask": steps(4, 5) > 128}
    feed = {"x": steps(2, 3, 4, 5, dtype=dtype)}
    (want,) = oracle(text, weights=weights)(feed)
    for executor in EXECUTORS:
        (got,) = run(text, feed, weights=weights, executor=executor)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        distance = abs(got.astype(int) - want)
        assert distance.max() <= 1 and distance.mean() < 0.1


@pytest.mark.parametrize(
    "call",
    [
        "QGemm <alpha = 0.5> (a, xs, xz, b, scales, zeros, sums)",
        "QGemm <transB = 1> (a, fine, xz, a, fine, xz, , ys, xz)",
        "MatMulIntegerToFloat(a, b, xs, scales, xz, zeros, bias)",
        "DynamicQuantizeMatMul(x, b, scales, zeros, bias)",
        "DynamicQuantizeMatMul(x, b, xs)",
        "DequantizeLinear <axis = 1> (b, scales, zeros)",
        "QuantizeLinear(x, xs, xz)",
    ],
)
def test_products(call):
    text = f"g (uint8[3,8] a, float[3,8] x) => (y) {{ y = com.microsoft.{call} }}"
    weights = parameters(np.uint8) | {"b": steps(8, 5), "zeros": steps(5), "bias": normal(5)}
    weights |= {"scales": abs(normal(5)) / 50, "sums": steps(5, dtype=np.int32)}
    check(text, {"a": steps(3, 8), "x": normal(3, 8)}, weights=weights)


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "width", "zero_width"),
    [(np.uint8, 4, 24, 2), (np.uint8, 8, 48, 3), (ml_dtypes.int4, 4, 48, 3)],
)
def test_a_quantised_embedding(dtype, bits, width, zero_width, with_zeros):
    text = f"""g (int64[2,2] i) => (y) {{ y = com.microsoft.GatherBlockQuantized
        <bits = {bits}, block_size = 16> (table, i, scales{", zeros" * with_zeros}) }}"""
    weights = {"table": steps(6, width, dtype=dtype), "scales": normal(6, 3)}
    weights["zeros"] = steps(6, zero_width, dtype=dtype)
    check(text, {"i": i64([[5, 0], [-2, 1]])}, weights=weights)


@pytest.mark.parametrize(
    "call",
    [
        'FusedConv <activation = "Relu", pads = [1,1]> (x, w, bias, x)',
        'FusedConv <activation = "Clip", activation_params = [0.0, 0.5]> (x, w)',
        'FusedConv <activation = "HardSigmoid", activation_params = [0.3, 0.4]> (x, w, bias)',
        'FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3, transB = 1> (m, m, bias)',
        'FusedGemm <activation = "Tanh", alpha = 0.5, transA = 1> (m, m)',
    ],
)
def test_fused_activations(call):
    text = f"g (float[2,3,5] x, float[3,4] m) => (y) {{ y = com.microsoft.{call} }}"
    weights = {"w": normal(3, 3, 3), "bias": normal(3)}
    check(text, {"x": normal(2, 3, 5), "m": normal(3, 4)}, weights=weights)
