"""A fault in code that does not run rejects no model, and is an error once the code does run."""

import numpy as np
import pytest

import engine
from tests.engine.frontends.onnx.harness import assert_same, f32, i64, model_of

CONSTANTS = """<float[2] w = {1, 2}, int64[1] k = {7}, int64[1] zero = {0}, int64[1] two = {2},
    int64[2] unclear = {-1, -1}, float[1] bad = {-1}, int64 none = {0}, int64 nine = {9},
    int64[2] vast = {1000000, 1000000000}, int64[2] absurd = {4000000000, 4000000000},
    float16[2] h = {0, 0}>"""
FAULTS = {
    "index": "b = Gather(w, k)",
    "index into halves": "f = Cast <to = 1> (h)  b = Gather(f, k)",
    "index, used later": "g = Gather(w, k)  s = Sqrt(g)  b = Mul(x, s)",
    "index, as a size": "g = Gather(two, k)  b = Reshape(x, g)",
    "scatter": "b = ScatterElements(w, k, bad)",
    "division": "q = Div(k, zero)  b = Cast <to = 1> (q)",
    "remainder of a size": "s = Shape(x)  q = Mod(s, zero)  b = Cast <to = 1> (q)",
    "count of elements": "b = Reshape(w, k)",
    "two unknown sizes": "r = Reshape(w, unclear)  b = Reshape(r, two)",
    "axis": "b = ReduceSum(x, k)",
    "step": "b = Slice(x, zero, two, zero, zero)",
    "scale": 'b = Resize(x, "", bad)',
    "position": "s = SequenceConstruct(w)  b = SequenceAt(s, nine)",
    "memory": "m = ConstantOfShape(vast)  c2 = CumSum(m, none)  r = ReduceMax <keepdims = 0> (c2)"
    "  b = Mul(x, r)",
    "size": "m = ConstantOfShape(absurd)  c2 = CumSum(m, none)  r = ReduceMax <keepdims = 0> (c2)"
    "  b = Mul(x, r)",
}
#: `n` trips, or with `c` the branch, reach the fault. Without it, each gives `x`.
FORMS = {
    "branch": """y = If(c) <then_branch = t () => (b) { FAULT },
        else_branch = e () => (a) { a = Identity(x) }>""",
    "loop": """y = Loop(n, "", x) <body = l (int64 i, bool on, v) => (on, b) { FAULT }>""",
    "loop in a branch": """y = If(c) <else_branch = e () => (a) { a = Identity(x) },
        then_branch = t () => (z) {
        z = Loop(nine, "", x) <body = l (int64 i, bool on, v) => (on, b) { FAULT }> }>""",
    "scan": "y = Scan(x, rows) <num_scan_inputs = 1, body = l (v, row) => (b) { FAULT }>",
}
X = f32([3, 4])


def graph(form, fault):
    head = "g (float[2] x, bool c, int64 n, float[T] rows) => (y)"
    return model_of(f"{head} {CONSTANTS} {{ {form.replace('FAULT', fault)} }}")


def feed(runs):
    return {"x": X, "c": np.array(runs), "n": i64(runs), "rows": f32([1] * runs)}


def check_fault_waits(form, fault, **settings):
    model = engine.load(graph(form, fault), **settings)
    assert_same(model.run(feed(False)), [X])
    with pytest.raises((engine.EngineError, MemoryError)):
        model.run(feed(True))
    assert_same(model.run(feed(False)), [X])


@pytest.mark.parametrize("executor", ["interpreter", "vm"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("form", FORMS)
def test_a_fault_waits_for_its_code_to_run(form, fault, executor):
    check_fault_waits(FORMS[form], FAULTS[fault], device="cpu", executor=executor)


@pytest.mark.parametrize("form", ["branch", "loop"])
@pytest.mark.parametrize("fault", ["index", "memory", "size"])
def test_on_a_gpu(form, fault, gpu):
    check_fault_waits(FORMS[form], FAULTS[fault], device=gpu)


@pytest.mark.parametrize("fault", ["index", "axis"])
def test_the_error_names_the_node(fault):
    with pytest.raises(engine.RunError, match=r'node "b".*out of range'):
        engine.load(graph(FORMS["branch"], FAULTS[fault]), device="cpu").run(feed(True))


@pytest.mark.parametrize("fault", ["index", "axis", "count of elements"])
def test_a_loop_that_is_known_to_make_no_trip_compiles_at_load(fault):
    form = FORMS["loop"].replace("Loop(n,", "Loop(none,")
    model = engine.load(graph(form, FAULTS[fault]), device="cpu", compile_after_load=False)
    assert_same(model.run(feed(True)), [X])


@pytest.mark.parametrize("form", ["branch", "loop"])
def test_a_wrong_dtype_is_refused_wherever_it_is(form):
    with pytest.raises(engine.ModelError, match='node "b"'):
        engine.load(graph(FORMS[form], "b = Add(x, k)"), device="cpu")
