"""Sequences and optionals, against onnxruntime."""

import numpy as np
import pytest

import engine
from tests.engine.frontends.onnx.harness import f32, i64, normal
from tests.engine.vm.harness import ON_THE_HOST, check, instructions, load

EDITS = """g (seq(float[?]) s, float[N] x, int64 i, int64 j) => (seq(float[?]) t, y, n, u) {
    a = SequenceInsert(s, x, i)  t = SequenceErase(a, j)  y = SequenceAt(a, j)
    n = SequenceLength(s)  u = SequenceErase(s) }"""
RAGGED = [normal(2), normal(0), normal(3)]


def test_edits_leave_the_original_alone(device):
    positions = [(0, 0), (3, -1), (-3, 2), (-1, -4)]
    feeds = [{"s": RAGGED, "x": normal(4), "i": i64(i), "j": i64(j)} for i, j in positions]
    check(EDITS, feeds, device=device)
    assert len(RAGGED) == 3


@pytest.mark.parametrize("settings", ON_THE_HOST)
@pytest.mark.parametrize(("i", "j"), [(4, 0), (-4, 0), (0, 4), (0, -5)])
def test_a_position_out_of_range(settings, i, j):
    with pytest.raises(engine.RunError, match=r"Sequence.*out of range"):
        load(EDITS, **settings)(s=RAGGED, x=normal(4), i=i, j=j)


def test_a_sequence_of_known_elements_costs_nothing():
    text = """g (float[N,6] x) => (y) <int64 two = {2}, int64 last = {-1}, int64 first = {0}> {
        s = SplitToSequence <axis = 1> (x, two)  a = SequenceAt(s, last)
        t = SequenceErase(s, first)  u = SequenceInsert(t, a, last)
        y = ConcatFromSequence <axis = 0> (u) }"""
    check(text, [{"x": normal(3, 6)}])
    assert instructions(load(text).executable.code).count("Builtin") == 0


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (-1, 0), (1, 1), (-1, 1)])
def test_joining_any_number(axis, new_axis):
    text = f"""g (seq(float[?,?]) s) => (y) {{
        y = ConcatFromSequence <axis = {axis}, new_axis = {new_axis}> (s) }}"""
    shapes = [[2, 3], [2, 3], [2, 3]]
    if not new_axis:
        shapes[1][axis], shapes[2][axis] = 0, 5
    parts = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    check(text, [{"s": parts}, {"s": parts[:1]}])
    with pytest.raises(engine.ShapeError, match="sizes of the elements differ"):
        load(text)(s=[normal(2, 3), normal(1, 1)])
    with pytest.raises(engine.RunError, match="a sequence of 0"):
        load(text)(s=[])


def test_splitting_into_any_number():
    text = """g (float[N,M] x, int64 most, int64[K] sizes) => (a, b, c, d) {
        a = SplitToSequence <axis = 1> (x, most)  b = SplitToSequence(x, sizes)
        c = SplitToSequence <keepdims = 0> (x)  d = SplitToSequence <axis = -1> (x) }"""
    feed = {"x": normal(4, 5), "most": i64(2), "sizes": i64([1, 0, 3])}
    check(text, [feed, feed | {"most": i64(7), "sizes": i64([4])}])
    for sizes in ([1, 2], [3, 2], [5, -1], [-1, 5]):
        with pytest.raises(engine.ShapeError, match="SplitToSequence"):
            load(text)(feed | {"sizes": i64(sizes)})


def test_a_loop_reads_what_it_appended(device):
    text = """g (int64 n, float[2] x) => (y) <int64 zero = {0}, int64 last = {-1}> {
        empty = SequenceEmpty()
        s = Loop(n, "", empty) <body = b (int64 i, bool on, seq(float[2]) t) => (bool again, u) {
            again = Identity(on)  later = Greater(i, zero)
            v = If(later) <then_branch = t () => (a) { p = SequenceAt(t, last)  a = Add(p, x) },
                           else_branch = e () => (b) { b = Identity(x) }>
            u = SequenceInsert(t, v) }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (s) }"""
    check(text, [{"n": i64(4), "x": normal(2)}], device=device)


def test_mapping_over_elements_of_undeclared_rank():
    text = """g (seq(float[]) s, seq(float[]) t, float k) => (seq(float[]) y, seq(int64[?]) z) {
        y, z = SequenceMap(s, t, k) <body = b (float[] a, float[] b, float c)
            => (float[] d, int64[?] e) { m = Mul(a, c)  d = Add(m, b)  e = Shape(a) }> }"""
    matrices = [normal(2, 3), normal(1, 2)]
    feeds = [{"s": s, "t": s, "k": f32(2)} for s in ([], RAGGED, matrices, [])]
    want = [[[3 * x for x in f["s"]], [i64(x.shape) for x in f["s"]]] for f in feeds]
    check(text, feeds, want=want)
    with pytest.raises(engine.ShapeError, match="lengths of the sequences differ"):
        load(text)(s=RAGGED, t=RAGGED[:2], k=f32(2))


def test_an_element_of_another_rank_than_declared():
    model = load("g (seq(float[?]) s, int64 i) => (y) { x = SequenceAt(s, i)  y = Neg(x) }")
    with pytest.raises(engine.InputError, match=r"got float32\[2, 2\]"):
        model(s=[normal(2, 2)], i=0)


def test_an_optional_input_and_output(device):
    text = """g (optional(float[N]) x) => (optional(float[N]) y, bool there) {
        there = OptionalHasElement(x)
        y = If(there) <then_branch = t () => (optional(float[N]) a) {
                v = OptionalGetElement(x)  w = Neg(v)  a = Optional(w) },
            else_branch = e () => (optional(float[N]) b) { b = Optional <type = float[N]> () }> }"""
    x = normal(3)
    want = [[-x, np.array(True)], [None, np.array(False)]]
    check(text, [{"x": x}, {}], want=want, device=device)


@pytest.mark.parametrize("settings", ON_THE_HOST)
@pytest.mark.parametrize("inner", ["float[N]", "seq(float[N])"])
def test_an_empty_optional_has_no_element(settings, inner):
    model = load(f"g (optional({inner}) x) => (y) {{ y = OptionalGetElement(x) }}", **settings)
    with pytest.raises(engine.RunError, match=r"OptionalGetElement.*expected a (tensor|sequence)"):
        model()


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (-1, 0), (1, 1), (-1, 1)])
def test_a_loop_over_slices_that_only_appends_is_native(axis, new_axis):
    text = f"""g (float[2,T,3] x) => (y, n, z) <int64 last = {{-1}}> {{
        parts = SplitToSequence <axis = 1, keepdims = 0> (x)  count = SequenceLength(parts)
        empty = SequenceEmpty()
        s = Loop(count, "", empty) <body = b (int64 i, bool on, seq(float[2,3]) t)
                => (bool again, u) {{
            again = Identity(on)  p = SequenceAt(parts, i)  q = Neg(p)  u = SequenceInsert(t, q) }}>
        y = ConcatFromSequence <axis = {axis}, new_axis = {new_axis}> (s)
        n = SequenceLength(s)  z = SequenceAt(s, last) }}"""
    check(text, [{"x": normal(2, steps, 3)} for steps in (4, 1)])
    check(text.replace("(y, n, z)", "(s, y)"), [{"x": normal(2, 4, 3)}])
    assert {"Builtin", "Branch"}.isdisjoint(instructions(load(text).executable.code))
    with pytest.raises(engine.ShapeError, match="the sequence is empty"):
        load(text)(x=normal(2, 0, 3))
