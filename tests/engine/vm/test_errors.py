"""Bad values and runaway programs raise clear errors, and the VM works afterwards."""

import _thread
import threading

import numpy as np
import pytest

import engine
import engine.ort
from engine import ir
from engine.values import Closure, Tagged
from tests.engine.frontends.onnx.harness import f32, model_of, normal
from tests.engine.vm import programs
from tests.engine.vm.harness import ON_THE_HOST, machine
from tests.engine.vm.programs import COUNT, PAIR

X = f32([1, 2])


@pytest.mark.parametrize("settings", ON_THE_HOST[:2])
@pytest.mark.parametrize(
    ("program", "call", "cause"),
    [
        (programs.switches, ("main", 2, X), '"main": no such mode'),
        (programs.switches, ("main", 4, X), "no case 4 among 4"),
        (programs.switches, ("main", -5, X), "no case -5 among 4"),
        (programs.data_types, ("main", X, X), "expected a tuple, got a tensor"),
        (programs.data_types, ("main", X, Tagged(1, (X, [X]))), "expected a tuple, got a sequence"),
        (programs.data_types, ("main", X, Tagged(1, ("x", Tagged(0)))), "expected a tensor, got"),
        (programs.data_types, ("main", X, Tagged(1, (normal(3), Tagged(0)))), r"got float32\[3\]"),
        (programs.data_types, ("main", X, Tagged(1, (X,))), "a tuple of 1 has no field 1"),
        (programs.data_types, ("main", X, Tagged(7)), "no case 7 among 2"),
        (programs.closures, ("twice", {}, X), "expected a closure, got a map"),
        (programs.closures, ("twice", Closure("absent"), X), "no function 'absent'"),
        (programs.closures, ("twice", Closure("affine"), X), "'affine'.* arguments"),
        (programs.closures, ("twice", lambda x: (x, x), X), "expected 1 results, got 2"),
        (programs.closures, ("twice", lambda x: x[:1], X), r"got float32\[1\]"),
        (programs.sizes, ("main", 2, normal(3)), "counts of elements differ"),
        (programs.updates, ("main", normal(4, 2), 5), "an index is out of range"),
    ],
)
def test_a_bad_value_is_named(program, call, cause, settings):
    builder, (good, *_) = program()
    vm = machine(builder, **settings)
    with pytest.raises(engine.EngineError, match=cause):
        vm.invoke(*call)
    assert vm.invoke(*good)


def test_what_a_tail_called_closure_returns_is_checked_before_a_kernel_reads_it():
    b = engine.Builder()

    @b.function("closure", PAIR)
    def apply(f, x):
        return b.call(f, x, returns=PAIR)

    @b.function("closure", PAIR)
    def main(f, x):
        return apply(f, x) + 1

    with pytest.raises(engine.ShapeError, match=r"expected float32\[2\], got float32\[1\]"):
        machine(b).invoke("main", lambda x: x[:1], X)


def test_recursion_is_limited_by_the_setting_and_not_by_python():
    builder, _ = programs.recursion()
    np.testing.assert_array_equal(machine(builder).invoke("nested", 20_000, X)[0], X + 20_000)
    vm = machine(builder, max_call_depth=50)
    with pytest.raises(engine.RunError, match=r"more than 50 deep \(max_call_depth\)"):
        vm.invoke("nested", 50, X)
    np.testing.assert_array_equal(vm.invoke("nested", 49, X)[0], X + 49)
    np.testing.assert_array_equal(vm.invoke("even", 500, X)[0], X + 500)


def test_the_interpreter_has_tail_calls_and_stops_runaway_recursion():
    vm = machine(programs.recursion()[0], executor="interpreter")
    with pytest.raises(engine.RunError, match="too deep"):
        vm.invoke("nested", 20_000, X)
    np.testing.assert_array_equal(vm.invoke("even", 1200, X)[0], X + 1200)


def endless():
    """Each function ends only if its argument is 0."""
    b = engine.Builder()

    @b.function(COUNT)
    def main(n):
        return b.loop(lambda _, x: b.next(x + n, go=ir.not_equal(n, 0)), n)

    @b.function(COUNT)
    def idle(n):
        return b.loop(lambda _, x: x + 0, n, go=ir.not_equal(n, 0))

    @b.function(COUNT, returns=COUNT)
    def calls(n):
        return b.if_(ir.not_equal(n, 0), lambda: calls(n), lambda: n)

    return b.module()


@pytest.mark.parametrize("settings", ON_THE_HOST)
@pytest.mark.parametrize("function", ["main", "idle", "calls"])
def test_a_timeout_stops_an_endless_run(function, settings):
    model = engine.load(endless(), **settings)
    with pytest.raises(engine.CancelledError, match="timeout"):
        model.invoke(function, {"n": 1}, timeout=0.05)
    assert model.invoke(function, {"n": 0}) == [0]


def test_a_timeout_stops_an_endless_loop_on_the_gpu(gpu):
    model = engine.load(endless(), device=gpu, placement={"*": gpu})
    with pytest.raises(engine.CancelledError, match="timeout"):
        model(n=1, timeout=0.05)
    assert model(n=0)["output"] == 0


@pytest.mark.parametrize("function", ["main", "calls"])
def test_ctrl_c_stops_an_endless_run(function):
    model = engine.load(endless(), device="cpu")
    model.invoke(function, {"n": 0})
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        model.invoke(function, {"n": 1})
    assert model.invoke(function, {"n": 0}) == [0]


def test_terminate_stops_an_endless_onnx_loop():
    text = """g (bool go, float x) => (float y) {
        y = Loop("", go, x) <body = b (int64 i, bool on, float v) => (bool again, float w) {
            again = Identity(on)  w = Neg(v) }> }"""
    data, options = model_of(text).SerializeToString(), engine.ort.RunOptions()
    session = engine.ort.InferenceSession(data, providers=["CPUExecutionProvider"])
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(engine.CancelledError):
        session.run(None, {"go": np.array(True), "x": f32(1)}, options)
    assert session.run(None, {"go": np.array(False), "x": f32(1)}) == [1]
