"""If, Loop, Scan and model-local functions, against onnxruntime."""

import numpy as np
import pytest

import engine
from devices.segment import Launch
from tests.engine.frontends.onnx.harness import f32, i64, normal, run
from tests.engine.vm.harness import ON_THE_HOST, check, instructions, load, native_trip

YES, NO = np.array(True), np.array(False)

RNN = """g (float[T,1,8] xs, float[1,16] h0) => (float[1,16] last, float[T,1,16] all)
        <int64 zero = {0}, bool go = {1}, float limit = {0}> {
    shape = Shape(xs)  steps = Gather(shape, zero)
    last, all = Loop(steps, go, h0) <body = b (int64 t, bool on, float[1,16] h)
            => (bool again, float[1,16] next, float[1,16] seen) {
        x = Gather(xs, t)  xw = MatMul(x, w)  hu = MatMul(h, u)  z = Add(xw, hu)
        gate = Sigmoid(z)  moved = Tanh(z)
        total = ReduceSum <keepdims = 0> (x)  strong = Greater(total, limit)
        next = If(strong) <then_branch = t () => (float[1,16] kept) { kept = Identity(moved) },
                           else_branch = e () => (float[1,16] low) { low = Mul(moved, gate) }>
        seen = Identity(next)  again = Identity(on) }> }"""
RNN_WEIGHTS = {"w": normal(8, 16) / 4, "u": normal(16, 16) / 4}

UNTIL = """g (int64 most, bool go, float[2] x, float top) => (float[2] y, float[T,2] all) {
    y, all = Loop(most, go, x) <body = b (int64 i, bool c, float[2] v)
            => (bool again, float[2] w, float[2] seen) <float one = {1}> {
        w = Add(v, one)  seen = Identity(v)
        high = ReduceMax <keepdims = 0> (w)  again = Less(high, top) }> }"""


def test_a_loop_with_a_branch(device):
    feeds = [{"xs": normal(steps, 1, 8), "h0": normal(1, 16)} for steps in (9, 1, 0)]
    check(RNN, feeds, weights=RNN_WEIGHTS, device=device)


def test_a_simple_loop_is_one_segment_with_few_launches():
    code = load(RNN, weights=RNN_WEIGHTS).executable.code
    assert instructions(code).count("RunSegment") == 1
    assert "Branch" not in instructions(code)
    assert sum(isinstance(step, Launch) for step in native_trip(code)) <= 8


def test_collected_rows_outgrow_their_buffer(device):
    runs = [(2**63 - 1, YES, 100), (30, YES, 100), (8, YES, 100), (50, YES, 8), (50, YES, -5)]
    runs += [(5, NO, 9), (0, YES, 9), (-3, YES, 9)]
    feeds = [{"most": i64(n), "go": go, "x": f32([0, -1]), "top": f32(top)} for n, go, top in runs]
    check(UNTIL, feeds, device=device)


def test_a_loop_with_no_count():
    feeds = [{"go": YES, "x": f32([0, 1]), "top": f32(40)}]
    check(UNTIL.replace("int64 most, ", "").replace("Loop(most", 'Loop(""'), feeds)


def test_carried_values_change_places():
    text = """g (int64 n, float[3] a, float[3] b, float[3] c) => (x, y, z, a2) {
        x, y, z = Loop(n, "", a, b, c) <body = l (int64 i, bool on, float[3] p, float[3] q,
                float[3] r) => (bool again, float[3] p2, float[3] q2, float[3] r2) {
            again = Identity(on)  p2 = Identity(q)  q2 = Identity(r)  r2 = Sub(p, q) }>
        a2 = Identity(a) }"""
    arrays = {name: normal(3, seed=seed) for seed, name in enumerate("abc")}
    check(text, [{"n": i64(n), **arrays} for n in (0, 1, 2, 7)])


def test_a_carried_shape_grows(device):
    text = """g (int64 n, float[N,2] x) => (float[M,2] y, float[T] sums) {
        y, sums = Loop(n, "", x) <body = b (int64 i, bool on, float[?,2] v)
                => (bool again, float[?,2] w, float sum) {
            again = Identity(on)  w = Concat <axis = 0> (v, x)
            sum = ReduceSum <keepdims = 0> (w) }> }"""
    check(
        text, [{"n": i64(n), "x": normal(rows, 2)} for n, rows in ((3, 2), (0, 1))], device=device
    )


def test_a_carried_rank_changes_on_the_first_trip():
    text = """g (int64 n, float[3] x) => (y, all) <float zero = {0}> {
        y, all = Loop(n, "", zero) <body = b (int64 i, bool on, v) => (bool again, w, seen) {
            again = Identity(on)  w = Add(v, x)  seen = Cast <to = 1> (i) }> }"""
    x, counts = normal(3), (3, 1, 0)
    want = [[n * x if n else f32(0), f32(range(n))] for n in counts]
    check(text, [{"n": i64(n), "x": x} for n in counts], want=want)


def test_rows_whose_size_only_the_body_knows():
    text = """g (int64 n, float[N] x) => (all) {
        all = Loop(n, "") <body = b (int64 i, bool on) => (bool again, int64[?,?] at) {
            again = Identity(on)  found = NonZero(x)  at = Add(found, i) }> }"""
    x = f32([0, 1, 0, 2])
    want = [[i64([[[1, 3]], [[2, 4]]])], [np.zeros((0, 1, 0), np.int64)]]
    check(text, [{"n": i64(n), "x": x} for n in (2, 0)], want=want)


def test_rows_that_differ_in_size_are_an_error():
    text = """g (int64 n) => (all) <int64 zero = {0}, int64 one = {1}> {
        all = Loop(n, "") <body = b (int64 i, bool on) => (bool again, int64[?] r) {
            again = Identity(on)  r = Range(zero, i, one) }> }"""
    with pytest.raises(engine.ShapeError, match="sizes of the elements differ"):
        load(text)(n=3)


def test_strings_are_carried_and_collected():
    text = """g (int64 n, string[1] s) => (string[1] y, string[T,1] all) {
        y, all = Loop(n, "", s) <body = b (int64 i, bool on, string[1] v)
                => (bool again, string[1] w, string[1] seen) {
            again = Identity(on)  w = StringConcat(v, s)  seen = Identity(v) }> }"""
    check(text, [{"n": i64(n), "s": np.array(["ab"], object)} for n in (3, 0)])


def test_nested_loops_see_every_outer_name():
    text = """g (int64 n, float[2] x) => (float[2] y, float[T,2] all) {
        y, all = Loop(n, "", x) <body = outer (int64 i, bool on, float[2] v)
                => (bool again, float[2] w, float[2] seen) {
            again = Identity(on)  seen = Identity(v)
            w = Loop(i, "", v) <body = inner (int64 j, bool c, float[2] a) => (bool d, float[2] z) {
                d = Identity(c)  k = Cast <to = 1> (j)  m = Mul(k, x)  s = Add(a, m)
                half = Constant <value = float {0.5}> ()  h = Mul(v, half)  z = Sub(s, h) }> }> }"""
    check(text, [{"n": i64(n), "x": normal(2)} for n in (5, 0)])


def test_a_guard_on_outer_sizes_leaves_the_loop_native_and_may_fail():
    text = """g (int64 n, float[A] x, float[B] step) => (float[?] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[?] v) => (bool again, float[?] w) {
            again = Identity(on)  w = Add(v, step) }> }"""
    assert "Branch" not in instructions(load(text).executable.code)
    sizes = [(3, 4, 4), (3, 4, 1), (3, 1, 4), (0, 2, 5), (2, 4, 4)]
    check(text, [{"n": i64(n), "x": normal(a), "step": normal(b)} for n, a, b in sizes])


def test_a_carried_weight_that_never_changes_is_a_constant():
    text = """g (int64 n, float[1,16] x) => (float[1,16] y, float[16,16] same) {
        y, same = Loop(n, "", x, u) <body = b (int64 i, bool on, float[1,16] v, float[16,16] m)
                => (bool again, float[1,16] w, float[16,16] m2) {
            again = Identity(on)  w = MatMul(v, m)  m2 = Identity(m) }> }"""
    weights = {"u": RNN_WEIGHTS["u"]}
    check(text, [{"n": i64(3), "x": normal(1, 16)}], weights=weights)
    trip = native_trip(load(text, weights=weights).executable.code)
    bodies = [step.kernel.body for step in trip if isinstance(step, Launch)]
    assert any(hasattr(body, "weights") and body.weights.packing for body in bodies)


def test_a_fault_in_a_late_trip_names_its_node(device):
    text = """g (int64 n, float[4] x) => (float[T] all) {
        all = Loop(n, "") <body = b (int64 i, bool on) => (bool again, float picked) {
            again = Identity(on)  picked = Gather(x, i) }> }"""
    model, x = load(text, device=device), normal(4)
    with pytest.raises(engine.RunError, match=r"picked.*out of range"):
        model(n=6, x=x)
    np.testing.assert_array_equal(model(n=4, x=x)["all"], x)


def branches(then, otherwise, inputs="bool c, float[N,M] x", prelude=""):
    return f"""g ({inputs}) => (y) {{ {prelude}
        y = If(c) <then_branch = t () => (a) {{ {then} }},
                   else_branch = e () => (b) {{ {otherwise} }}> }}"""


def both_ways(x):
    return [{"c": c, "x": x} for c in (YES, NO, YES)]


def test_branches_of_different_sizes(device):
    text = branches("a = Transpose(x)", "b = Concat <axis = 0> (x, x)")
    check(text, both_ways(normal(2, 3)), device=device)


def test_branches_of_different_ranks():
    x, text = normal(2, 3), branches("a = ReduceSum <keepdims = 0> (x)", "b = Neg(x)")
    check(text, both_ways(x), want=[[x.sum()], [-x], [x.sum()]])


def test_a_squeeze_that_depends_on_a_size():
    prelude = """one = Constant <value = int64[1] {1}> ()  m = Shape <start = 1> (x)
        c = Equal(m, one)"""
    text = branches("a = Squeeze(x, one)", "b = Identity(x)", "float[N,M] x", prelude)
    column, matrix = normal(3, 1), normal(3, 2)
    check(text, [{"x": column}, {"x": matrix}], want=[[column[:, 0]], [matrix]])


@pytest.mark.parametrize("settings", ON_THE_HOST)
def test_sizes_that_do_not_fit_matter_only_in_the_branch_that_runs(settings):
    text = branches("a = MatMul(x, x)", "b = Neg(x)", "bool c, float[2,3] x")
    model, x = load(text, **settings), normal(2, 3)
    with pytest.raises(engine.RunError, match="inner sizes differ"):
        model(c=True, x=x)
    np.testing.assert_array_equal(model(c=False, x=x)["y"], -x)


def test_an_axis_that_is_valid_only_when_its_branch_runs():
    inputs = "bool c, float[N,M] x, int64[1] axis"
    text, x = branches("a = ReduceSum(x, axis)", "b = Neg(x)", inputs), normal(2, 3)
    feeds = [{"c": c, "x": x, "axis": i64([axis])} for c, axis in ((NO, 7), (YES, 1), (YES, 0))]
    check(text, feeds)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (branches("a = Neg(x)", "b = Shape(x)"), "may be float32.* or int64"),
        (branches("a = Neg(x)", "b = Neg(x)", "float c, float[2] x"), "must be a bool"),
        (UNTIL.replace("Loop(most, go, x)", "Loop(most, go, x, x)"), "takes 3 inputs"),
        (UNTIL.replace("int64 most", "float most"), "expected an integer"),
    ],
)
def test_invalid_control_flow_is_refused_at_load(text, cause):
    with pytest.raises(engine.ModelError, match=cause):
        load(text)


@pytest.mark.parametrize(
    "node",
    [
        """y = If(c) <then_branch = t (float[2] k = {3, 4}) => (float[2] a) { a = Add(x, k) },
            else_branch = e () => (float[2] b) { b = Identity(x) }>""",
        """y = Loop(n, c, x) <body = b (float[1] k = {3}, int64 i, bool on, float[2] v,
            float[2] m = {0, 1}) => (bool on, float[2] w) { u = Add(v, k)  w = Add(u, m) }>""",
        """y = Scan(x, rows) <num_scan_inputs = 1,
            body = b (float[2] v, float[2] k = {3, 4}, float r) => (w) { w = Add(v, k) }>""",
    ],
)
def test_a_subgraph_may_list_its_initialisers_among_its_inputs(node):
    text = f"g (bool c, int64 n, float[2] x, float[1] rows) => (float[2] y) {{ {node} }}"
    feed = {"c": np.array(True), "n": i64(1), "x": f32([1, 2]), "rows": f32([0])}
    for executor in ("interpreter", "vm"):
        assert run(text, feed, executor=executor)[0].tolist() == [4, 6]


def test_scan_axes_and_directions(device):
    text = """g (float[2] s, float[2,T] a, float[T,2] b) => (float[2] t, y, z) {
        t, y, z = Scan(s, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [1, 0],
            scan_output_directions = [0, 1],
            body = b (float[2] u, float[2] p, float[2] q) => (float[2] v, float[2] m, float[2] n) {
                d = Mul(p, q)  v = Sub(d, u)  m = Identity(v)  n = Neg(p) }> }"""
    check(
        text,
        [{"s": normal(2), "a": normal(2, n), "b": normal(n, 2)} for n in (5, 1)],
        device=device,
    )


def test_the_first_scan_has_batches_and_lengths():
    text = """g (int64[B] n, float[B,2] s, float[B,T,2] x) => (float[B,2] t, float[B,T,2] y) {
        t, y = Scan(n, s, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[2] u, float[2] p) => (float[2] v, float[2] m) {
                v = Sub(p, u)  m = Identity(v) }> }"""
    feed = {"n": i64([4, 2, 1]), "s": normal(3, 2), "x": normal(3, 4, 2)}
    check(text, [feed], opset=8)
    with pytest.raises(engine.ShapeError, match="a sequence length is 5"):
        load(text, 8)(feed | {"n": i64([4, 5, 1])})


def test_a_local_function_with_a_loop_and_an_attribute():
    text = """g (int64 n, float[N] x) => (float[N] y) {
        a = local.Leak <slope = 0.5> (n, x)  y = local.Leak <slope = 3.0> (n, a) }
    <domain: "local", opset_import: ["": 21]>
    Leak <slope> (count, start) => (end) {
        end = Loop(count, "", start) <body = b (int64 i, bool on, float[?] v)
                => (bool again, float[?] w) {
            again = Identity(on)  w = LeakyRelu <alpha: float = @slope> (v) }> }"""
    check(text, [{"n": i64(2), "x": normal(5)}], opset={"": 21, "local": 1})
