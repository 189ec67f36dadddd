"""Kinds of fault that runtimes have shipped. Each test covers one kind, with every executor."""

import itertools

import numpy as np
import pytest

import engine
from engine import RunError, ShapeError
from tests.engine.frontends.onnx.harness import (
    EXECUTORS,
    assert_same,
    check,
    f32,
    graph,
    i64,
    load,
    model_of,
    normal,
    oracle,
    run,
)

each = pytest.mark.parametrize


@each("perm", list(itertools.permutations(range(3))))
def test_no_rewrite_assumes_what_a_transpose_does(perm):
    text = f"""g (float[3,3,3] a, float[3,3,3] b) => (left, right) {{
        t = Transpose <perm = {list(perm)}> (a)
        m = MatMul(t, w)  left = Add(m, bias)  right = MatMul(b, t) }}"""
    feed = {"a": normal(3, 3, 3), "b": normal(3, 3, 3, seed=1)}
    check(text, feed, weights={"w": normal(3, 3), "bias": normal(3)})


@each("through", [2, 6, 9, 10, 16])  # uint8, int32, bool, float16, bfloat16
@each("to", [1, 9])
def test_no_lossy_cast_is_dropped(through, to):
    text = f"g (float[6] x) => (y) {{ t = Cast <to = {through}> (x)  y = Cast <to = {to}> (t) }}"
    check(text, {"x": f32([1e-30, 0, 0.4, 1.5, 100.123, 200.7])}, rtol=0, atol=0)


def test_integers_pass_through_no_float():
    text = """g (int64[2] x) => (y, total, half) <int64 two = {2}> {
        y = Max(x, two)  total = ReduceSum(x)  half = Div(x, two) }"""
    big = 2**62 + 3
    check(text, {"x": i64([big, -7])}, want=[i64([big, 2]), i64([big - 7]), i64([big // 2, -3])])


@each("pool", ["AveragePool", "MaxPool", "LpPool"])
@each("fill", [0, -9])
def test_padding_is_not_folded_into_a_pool(pool, fill):
    text = f"""g (float[1,1,2,2] x) => (y)
        <int64[8] p = {{0,0,1,1,0,0,1,1}}, float v = {{{fill}}}> {{
        z = Pad(x, p, v)  y = {pool} <kernel_shape = [2,2], strides = [2,2]> (z) }}"""
    check(text, {"x": f32([[[[4, -8], [-12, 16]]]])})


@each(
    ("first", "second", "power"),
    [
        ("axes = [-1]", "axes = [-1]", 2),
        ("axes = [-1], keepdims = 0", "axes = [-1], keepdims = 0", 2),
        ("axes = [0]", "axes = [-1]", 2),
        ("axes = [-1]", "axes = [0, 1]", 4),
    ],
)
def test_what_only_looks_like_a_layer_norm(first, second, power):
    text = f"""g (float[4,4] x) => (y, c) <float power = {{{power}}}> {{
        m = ReduceMean <{first}> (x)  c = Sub(x, m)  s = Pow(c, power)
        v = ReduceMean <{second}> (s)  d = Sqrt(v)  y = Div(c, d) }}"""
    check(text, {"x": normal(4, 4)}, 17)


@each(
    "middle",
    [
        "p = Softmax <axis = 1> (s)",
        "t = Transpose <perm = [0,2,1]> (s)  p = Softmax(t)",
        "t = Softmax(s)  p = Transpose <perm = [0,2,1]> (t)",
        "t = Softmax(s)  p = Mul(t, s)",
        "t = Transpose <perm = [0,2,1]> (s)  u = Add(s, t)  p = Softmax(u)",
        "t = Transpose <perm = [1,0,2]> (s)  p = Softmax(t)",
    ],
)
def test_what_only_looks_like_attention(middle):
    text = f"""g (float[4,4,4] q, float[4,4,4] k, float[4,4,4] v) => (y) {{
        s = MatMul(q, k)  {middle}  y = MatMul(p, v) }}"""
    check(text, {name: normal(4, 4, 4, seed=n) for n, name in enumerate("qkv")})


@each(("op", "neutral"), [("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1), ("Pow", 1)])
@each("shape", [(1,), (2, 1)])
def test_a_neutral_operand_still_broadcasts(op, neutral, shape):
    text = f"g (float x) => (y) {{ v = {op}(x, c)  y = MatMul(v, w) }}"
    weights = {"c": np.full(shape, neutral, np.float32), "w": normal(1, 3)}
    check(text, {"x": f32(2)}, weights=weights)


def test_no_identity_of_algebra_swallows_nan():
    text = """g (float[3] x) => (a, b, c, d) <float zero = {0}> {
        a = Mul(x, zero)  b = Sub(x, x)  c = Div(x, x)  d = Equal(x, x) }"""
    lost = f32([np.nan, np.nan, 0])
    want = [lost, lost, f32([np.nan] * 3), np.array([False, True, True])]
    check(text, {"x": f32([np.nan, np.inf, 0])}, want=want)


def test_subgraphs_read_constants_and_values_from_any_depth():
    text = """g (bool a, bool b, float[2] x) => (y) <float[2] c = {1,2}> {
        s = Add(x, c)
        y = If(a) <then_branch = t () => (float[2] p) { p = Identity(c) },
                   else_branch = e () => (float[2] q) {
            q = If(b) <then_branch = u () => (float[2] r) { r = Mul(s, c) },
                       else_branch = v () => (float[2] w) { w = Neg(c) }> }> }"""
    flags = itertools.product([np.array(False), np.array(True)], repeat=2)
    check(text, [{"a": a, "b": b, "x": f32([3, 4])} for a, b in flags])


@each(("trips", "go"), [(0, True), (-1, True), (3, False)])
def test_a_loop_of_no_trips(trips, go):
    text = """g (int64 n, bool go, float[2] s) => (last, all) {
        last, all = Loop(n, go, s) <body = b (int64 i, bool c, float[2] v)
            => (bool c2, float[2] w, float[2] seen) {
            c2 = Identity(c)  w = Add(v, v)  seen = Identity(v) }> }"""
    feed = {"n": i64(trips), "go": np.array(go), "s": f32([5, 6])}
    check(text, feed, want=[feed["s"], np.zeros((0, 2), np.float32)])


@each("size", ["K", "0"])
@each(
    ("call", "value"),
    [
        ("MatMul(a, b)", 0),
        ("Gemm(a, b, seven)", 7),
        ('Einsum <equation = "ik,kj->ij"> (a, b)', 0),
        ("ReduceSum(c, last)", 0),
        ("ReduceProd(c, last)", 1),
        ("ReduceMax(c, last)", -np.inf),
        ("ReduceMin(c, last)", np.inf),
        ("ReduceLogSumExp(c, last)", -np.inf),
    ],
)
def test_an_empty_reduction_still_writes_its_output(call, value, size):
    text = f"""g (float[4,{size}] a, float[{size},1] b, float[4,{size}] c) => (y)
        <int64[1] last = {{-1}}, float seven = {{7}}> {{ y = {call} }}"""
    feed = {"a": normal(4, 0), "b": normal(0, 1), "c": normal(4, 0)}
    check(text, feed, want=[np.full((4, 1), value, np.float32)])


@each(
    ("opset", "call"),
    [
        *[(opset, f"{op}(x)") for op in ("Softmax", "LogSoftmax", "Hardmax") for opset in (11, 13)],
        (10, "Clip <min = -0.5, max = 0.5> (x)"),
        (9, "Slice <starts = [1], ends = [-1], axes = [2]> (x)"),
        (10, "Pad <pads = [0,1,0,0,0,2], value = 3.0> (x)"),
        (12, "ReduceSum <axes = [1]> (x)"),
        (17, "ReduceMax <axes = [0, 2]> (x)"),
        (12, "Unsqueeze <axes = [0, -1]> (x)"),
        (7, "Upsample <scales = [1.0, 1.0, 2.5]> (x)"),
        (9, "Upsample(x, scales)"),
        (10, "Resize(x, scales)"),
        (11, "Resize(x, scales, scales)"),
        (7, "Dropout(x)"),
    ],
)
def test_an_older_opset_keeps_its_own_meaning(opset, call):
    text = f"g (float[2,3,4] x) => (y) <float[3] scales = {{1, 1, 1.7}}> {{ y = {call} }}"
    check(text, {"x": normal(2, 3, 4)}, opset)


INDEXED = [
    "Gather(x, i)",
    "GatherElements(x, i)",
    "GatherND(x, i)",
    "ScatterElements(x, i, square)",
    "ScatterND(x, i, pair)",
]


def indexed(call):
    return f"""g (float[3,3] x, int64[2,2] i) => (y)
        <float[2,2] square = {{1,2,3,4}}, float[2] pair = {{5,6}}> {{ y = {call} }}"""


@each("call", INDEXED)
def test_negative_indices(call):
    check(indexed(call), {"x": normal(3, 3), "i": i64([[-1, -2], [-3, 0]])})


@each("executor", EXECUTORS)
@each("call", INDEXED)
def test_an_index_out_of_range_is_an_error_and_the_model_lives_on(call, executor):
    model, x = load(indexed(call), executor=executor), normal(3, 3)
    good = {"x": x, "i": i64([[0, 1], [2, 0]])}
    (before,) = model(good)
    for bad in (3, -4, 2**32, -(2**63), 2**63 - 1):
        with pytest.raises(RunError, match=r'node "y".*out of range'):
            model({"x": x, "i": i64([[0, 1], [bad, 0]])})
    np.testing.assert_array_equal(model(good)[0], before)


@each("executor", EXECUTORS)
def test_integer_division_never_traps(executor):
    text = "g (int64[2] a, int64[2] b) => (q, r) { q = Div(a, b)  r = Mod(a, b) }"
    model = load(text, executor=executor)
    quotient, rest = model({"a": i64([-(2**63), -7]), "b": i64([-1, 2])})
    assert (quotient.tolist(), rest.tolist()) == ([-(2**63), -3], [0, 1])
    with pytest.raises(RunError, match="division by zero"):
        model({"a": i64([1, 1]), "b": i64([1, 0])})


@each(
    "call",
    [
        "LayerNormalization(x, pair)",
        "InstanceNormalization(x, one, zero)",
        "GroupNormalization <num_groups = 1> (x, one, zero)",
        "MeanVarianceNormalization <axes = [2]> (x)",
    ],
)
def test_variance_is_not_lost_to_cancellation(call):
    text = f"""g (float[1,1,2] x) => (y)
        <float[2] pair = {{1,1}}, float[1] one = {{1}}, float[1] zero = {{0}}> {{ y = {call} }}"""
    check(text, {"x": f32([[[50000, 50002]]])}, want=[f32([[[-1, 1]]])])


def test_large_arguments_do_not_overflow():
    text = """g (float[2] x) => (a, b, c, d, e, f) {
        a = Softmax(x)  b = LogSoftmax(x)  c = ReduceLogSumExp(x)
        d = Softplus(x)  e = Sigmoid(x)  f = Tanh(x) }"""
    want = [[0, 1], [-2000, 0], [1000], [0, 1000], [0, 1], [-1, 1]]
    check(text, {"x": f32([-1000, 1000])}, want=list(map(f32, want)))


def test_a_long_sum_does_not_drift():
    """One running total in float32 would be out by 0.35%."""
    text = "g (float[N] x) => (y) { y = ReduceMean(x) }"
    check(text, {"x": np.full(500_000, 0.1, np.float32)}, want=[f32([0.1])], rtol=1e-3, atol=0)


@each("op", ["ScatterND", "ScatterElements"])
@each(("reduction", "last"), [("add", 200_007), ("mul", 24), ("max", 5), ("min", 1)])
def test_threads_do_not_race_on_one_output_element(op, reduction, last):
    shape = "N,1" if op == "ScatterND" else "N"
    text = f"""g (float[2] x, int64[{shape}] i, float[N] u) => (y) {{
        y = {op} <reduction = "{reduction}"> (x, i, u) }}"""
    updates = np.ones(200_000, np.float32)
    updates[[5, -5]] = (2, 5) if reduction != "mul" else (2, 6)
    rows = np.ones((200_000, 1) if op == "ScatterND" else 200_000, np.int64)
    check(text, {"x": f32([0, 2]), "i": rows, "u": updates}, want=[f32([0, last])], rtol=0)


def test_a_name_of_a_size_may_be_used_wrongly():
    text = "g (float[N,M] a, float[N,M] b) => (y) { y = Add(a, b) }"
    shapes = [((2, 3), (2, 3)), ((1, 3), (2, 1)), ((2, 3), (1, 1)), ((0, 1), (1, 3))]
    check(text, [{"a": normal(*a), "b": normal(*b)} for a, b in shapes])


@each("executor", EXECUTORS)
def test_a_wrong_guess_about_data_is_no_error(executor):
    text = """g (float[2,3] x, int64[2] shape) => (y) <float[3] row = {1,2,3}> {
        t = Reshape(x, shape)  n = LayerNormalization(t, row)  y = Shape(n) }"""
    model = load(text, executor=executor)
    assert model({"x": normal(2, 3), "shape": i64([0, -1])})[0].tolist() == [2, 3]
    with pytest.raises(ShapeError, match=r'node "n"'):
        model({"x": normal(2, 3), "shape": i64([-1, 2])})


def test_attention_weights_of_zero_still_pass_nan_on():
    text = """g (float[3,2] q, float[2,2] k, float[3,1] mask, float[2,3] v) => (y)
        <float zero = {0}> { s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)
        bad = IsNaN(p)  w = Where(bad, zero, p)  y = MatMul(w, v) }"""
    feed = {"q": normal(3, 2), "k": normal(2, 2), "mask": f32([[0], [-np.inf], [np.nan]])}
    feed["v"] = f32([[1, np.inf, 2], [1, 3, np.nan]])
    nan = np.nan
    check(text, feed, want=[f32([[1, np.inf, nan], [0, nan, nan], [0, nan, nan]])])


@each("axis", range(3))
@each(
    "body",
    [
        "y = MatMul(a, b)",
        "s = MatMul(a, b)  p = Softmax(s)  y = MatMul(p, v)",
        "y = Conv(a, w)",
        "s = Softmax(a)  y = CumSum(s, last)",
    ],
)
def test_a_size_that_only_a_later_node_shows_to_be_zero(body, axis, device):
    shapes = {"a": "B,M,K", "b": "B,K,M", "v": "B,M,2", "w": "2,M,1"}
    sizes = {name: 0 if n == axis else 3 for n, name in enumerate("BMK")} | {"2": 2, "1": 1}
    declared = ", ".join(f"float[{shape}] {name}" for name, shape in shapes.items())
    text = f"""g ({declared}, float[{sizes["B"]},{sizes["M"]},{sizes["K"]}] like) => (y, z)
        <int64 last = {{-1}}> {{ {body}  z = Add(a, like) }}"""
    feed = {name: normal(*map(sizes.get, shape.split(","))) for name, shape in shapes.items()}
    feed["like"] = feed["a"]
    assert_same(engine.load(model_of(text), device=device).run(feed), run(text, feed))


@each(
    ("taps", "geometry"),
    [
        ((3, 3), "strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]"),
        ((7, 2), "strides = [3, 3], pads = [4, 0, 2, 0]"),
        ((3, 4), "strides = [2, 3], dilations = [2, 2], pads = [3, 1, 0, 2]"),
        ((2, 5), "strides = [5, 1], dilations = [3, 2], group = 8"),
    ],
)
def test_a_transposed_convolution_keeps_an_infinity_in_its_window(taps, geometry, device):
    text = f"g (float[1,8,H,W] x) => (y) {{ y = ConvTranspose <{geometry}> (x, w) }}"
    weights, feed = (
        {"w": normal(8, 1 if "group" in geometry else 8, *taps)},
        {"x": normal(1, 8, 6, 7)},
    )
    feed["x"][0, 1, 3, 3] = np.inf
    want = oracle(text, weights=weights)(feed)
    assert_same(run(text, feed, weights=weights), want)
    assert_same(engine.load(model_of(text, weights=weights), device=device).run(feed), want)


def test_an_attribute_that_is_not_implemented_is_refused_by_name():
    x, lengths = np.ones((1, 1, 8), np.float32), [np.int32([0]), np.int32(1)]
    heads = "num_heads=1, kv_num_heads=1, novel=1"
    with pytest.raises(engine.UnsupportedError, match="attribute novel"):
        run(*graph("GroupQueryAttention", heads, [x, x, x, None, None, *lengths]))
    text = 'g (string[1] x) => (string[?] y) { y = StringNormalizer <locale = "tr_TR"> (x) }'
    with pytest.raises(engine.UnsupportedError, match="locale 'tr_TR'"):
        run(text, {"x": np.array(["I"], object)})
