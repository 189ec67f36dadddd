"""The quantised and fused operators of com.microsoft, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

import engine
from tests.engine.frontends.onnx.harness import (
    EXECUTORS,
    TRACED,
    Fixed,
    check,
    f32,
    graph,
    i32,
    i64,
    normal,
    oracle,
    run,
    steps,
)
from tests.engine.passes.weights.samples import products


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
        "NhwcMaxPool <kernel_shape = [2,2], pads = [1,0,1,0], strides = [1,2]> (x)",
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


@pytest.mark.parametrize("last", [0, 1])
def test_a_convolution_with_its_channels_first_or_last(last):
    zero, filters = np.array(100, np.uint8), steps(4, 3, 2, 2, dtype=np.int8) // 2
    others = f32(0.03), zero, filters, f32(0.002), np.array(0, np.int8), f32(0.05), zero
    inputs = [steps(2, 3, 5, 3), *map(Fixed, others), Fixed(i32([5, 0, -900, 7]))]
    check(*graph("QLinearConv", f"channels_last={last}, pads=[1,0,0,1]", inputs))


def test_a_quantised_mean():
    x, factors = (
        steps(2, 3, 5),
        [f32(0.5), np.array(9, np.uint8), f32(0.73), np.array(20, np.uint8)],
    )
    want = np.rint((x - 9.0).mean((0, 2)) * 0.5 / 0.73 + 20).astype(np.uint8)
    check(*graph("QLinearReduceMean", "axes=[0, -1], keepdims=0", [x, *factors]), want=[want])


@pytest.mark.parametrize(
    ("direction", "dtype", "columns"), [("bidirectional", np.int8, [32]), ("reverse", np.uint8, [])]
)
def test_a_quantised_lstm(direction, dtype, columns, device):
    count = 1 + (direction == "bidirectional")
    w, r = (steps(count, n, 32, dtype=dtype) // 2 for n in (10, 8))
    zeros = np.full((count, *columns), 60 * (dtype == np.uint8), dtype)
    factors = [
        abs(normal(count, *columns)) / 300,
        zeros,
        abs(normal(count, *columns, seed=1)) / 200,
        zeros,
    ]
    states = [normal(count, 2, 8, seed=n) for n in range(2)]
    inputs = [normal(4, 2, 10), *map(Fixed, (w, r, normal(count, 64))), None, *states]
    inputs += map(Fixed, [normal(count, 24), *factors])
    model, feed = graph(
        "DynamicQuantizeLSTM", f'hidden_size=8, direction="{direction}"', inputs, "y, h, c"
    )
    if device == "cpu" or columns:
        check(model, feed, executors=[*TRACED, device])
        loaded = engine.load(model, device=device)
        assert {p.weights.packing.dtypes[0] for p in products(loaded)} <= {"int8", "int16"}


@pytest.mark.parametrize("segments", [False, True])
def test_a_quantised_embedding_layer(segments):
    tables = [steps(9, 8), steps(5, 8), steps(2, 8), steps(8), steps(8, seed=1)]
    scales, zeros = [f32(n / 90) for n in range(1, 6)], [np.array(n, np.uint8) for n in steps(5)]
    fixed = [
        [Fixed(x) if segments or n != 2 else None for n, x in enumerate(each)]
        for each in (tables, scales, zeros)
    ]
    ids = [i32([[8, 0, 3], [1, 1, 2]]), i32([[0, 1, 1], [0, 0, 1]]) if segments else None]
    inputs = [*ids, *fixed[0], i32([[1, 1, 0], [1, 1, 1]]), *fixed[1], *fixed[2]]
    check(*graph("QEmbedLayerNormalization", "", inputs, "y, lengths"))


def test_fused_projections_mean_their_parts():
    common = "K = 32, block_size = 16"
    head = "g (float[3,32] x, float[3,32] skip) => (y, q, k, v, sum, z) {"
    fused = f"""{head}
        y, sum = com.microsoft.MatMulNBitsMlp <{common}, N = 8, activation = "silu">
            (x, skip, gain, a, s, bias, b, s)
        q, k, v = com.microsoft.MatMulNBitsQkv <{common}, Nq = 8, Nkv = 8, epsilon = 1e-5>
            (x, skip, gain, a, s, bias, b, s, , a, s)
        z = com.microsoft.MatMulNBitsQLoRA <{common}, N = 8, lora_bits = 4, lora_block_size = 16>
            (x, a, s, b, s, up, bias) }}"""
    product = f"com.microsoft.MatMulNBits <{common}, N = 8>"
    parts = f"""{head}
        n, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gain)
        q = {product}(n, a, s, , , bias)  k = {product}(n, b, s)  v = {product}(n, a, s)
        gate = com.microsoft.QuickGelu <alpha = 1.0> (q)  y = Mul(gate, k)
        base = {product}(x, a, s)  low = {product}(x, b, s)
        high = com.microsoft.MatMulNBits <K = 8, N = 8, block_size = 16> (low, up, bias)
        z = Add(base, high) }}"""
    weights = {"a": steps(8, 2, 8), "b": steps(8, 2, 8, seed=1), "up": steps(8, 1, 8)}
    weights |= {"s": normal(16) / 9, "gain": normal(32), "bias": normal(8)}
    feed = {"x": normal(3, 32), "skip": normal(3, 32, seed=1)}
    want = oracle(parts, weights=weights)(feed)
    check(fused, feed, weights=weights, want=want, atol=1e-3, executors=TRACED)


def test_products_of_narrow_floats():
    x, codes, bias = normal(3, 32), steps(8, 16), normal(8)
    scales = abs(normal(8, 2)).astype(ml_dtypes.float8_e4m3fn)
    spread = f32(scales).repeat(16, 1)
    fours = f32(np.stack([codes & 15, codes >> 4], 2).view(ml_dtypes.float4_e2m1fn)).reshape(8, 32)
    inputs = [x, *map(Fixed, (codes, scales.view(np.uint8), f32(0.5))), None, bias]
    want = x @ (fours * spread).T / 2 + bias
    check(*graph("MatMulBlockQuantizedFp4Weight", "", inputs), want=[want])
    eights = normal(8, 32).astype(scales.dtype)
    want = f32((x * 4).astype(scales.dtype)) / 4 @ (f32(eights) * spread).T + bias
    inputs = [x, Fixed(eights), Fixed(f32(scales)), f32(0.25), bias]
    check(*graph("MatMulBlockQuantizedFp8Weight", "block_size=16", inputs), want=[want])


def test_ordered_operators_mean_the_graph_that_they_replace():
    def rounded(name, scale):
        return f"""{name}_q = QuantizeLinear({name}, {scale}, zero)
            {name}_r = DequantizeLinear({name}_q, {scale}, zero)"""

    plain = f"""g (float[1,5,8] x, int32[1,5] mask) => (y) {{ {rounded("x", "s")}
        w = DequantizeLinear <axis = 1> (codes, scales)
        p0 = MatMul(x_r, w)  p = Add(p0, bias)  {rounded("p", "s")}
        k = Transpose <perm = [0,2,1]> (p_r)  a = MatMul(p_r, k)  {rounded("a", "coarse")}
        b = Mul(a_r, root)  c = Add(b, penalties)  d = Softmax(c)  {rounded("d", "fine")}
        e = MatMul(d_r, p_r)  {rounded("e", "s")}
        f0 = MatMul(e_r, w)  f1 = Add(f0, bias)  f = Add(f1, x_r)  {rounded("f", "s")}
        h = LayerNormalization(f_r, bias, bias)  {rounded("h", "s")}
        i = com.microsoft.Gelu(h_r)  {rounded("i", "s")}  y = Identity(i_r) }}"""
    ordered = """g (float[1,5,8] x, int32[1,5] mask) => (y) {
        a = com.microsoft.QuantizeWithOrder <order_input = 1, order_output = 1> (x, s)
        b = com.microsoft.QOrderedAttention
            <num_heads = 1, order_input = 1, order_weight = 0, order_output = 1>
            (a, s, s, s, s, t, t, t, scales, scales, scales, bias, bias, bias,
             coarse, fine, s, mask)
        c = com.microsoft.QOrderedMatMul <order_A = 1, order_B = 0, order_Y = 1>
            (b, s, t, scales, s, bias, a, s)
        d = com.microsoft.QOrderedLayerNormalization(c, s, bias, bias, s)
        e = com.microsoft.QOrderedGelu(d, s, s)
        y = com.microsoft.DequantizeWithOrder <order_input = 1, order_output = 1, to = 1> (e, s)
    }"""
    codes, feed = steps(8, 8, dtype=np.int8), {"x": normal(1, 5, 8), "mask": i32([[1, 1, 1, 0, 1]])}
    weights = {
        "codes": codes,
        "t": codes.T.copy(),
        "scales": abs(normal(8)) / 300,
        "bias": normal(8),
    }
    weights |= {"s": f32(0.04), "coarse": f32(0.2), "fine": f32(1 / 127), "root": f32(8**-0.5)}
    weights |= {"zero": np.array(0, np.int8), "penalties": f32((feed["mask"] - 1) * 1e4)}
    want = oracle(plain, weights=weights)(feed)
    check(ordered, feed, weights=weights, want=want, executors=TRACED)
