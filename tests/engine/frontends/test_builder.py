"""Modules written in Python, and the examples that use them."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import engine
from engine import ir
from engine.values import Closure, Tagged, type_key
from tests.engine.frontends.onnx.harness import assert_same, f32, normal
from tests.engine.vm import programs
from tests.engine.vm.harness import instructions, machine, native_trip
from tests.engine.vm.programs import COUNT, PAIR, VECTOR, tensor

EXAMPLES = Path(__file__).parents[3] / "examples"
X = f32([1, 2])


def test_programs_compute_what_they_say():
    assert_same(machine(programs.recursion()[0]).invoke("even", 3, X), [-(X + 3)])
    assert_same(machine(programs.closures()[0]).invoke("main", X, X), [f32([7, 26])])
    builder, (call, _) = programs.data_types()
    assert_same(machine(builder).invoke(*call), [f32([4, 15])])
    assert_same(machine(programs.switches()[0]).invoke("main", -3, X), [f32([1, 2, 1, 2])])


def test_named_sizes_pass_through_calls_and_are_checked():
    b = engine.Builder()

    @b.function(VECTOR, VECTOR)
    def join(x, y):
        return x + y, ir.concat([x, y], 0)

    @b.function(tensor("float32", "a"), tensor("float32", None))
    def main(x, y):
        total, both = join(x, y)
        return {"total": total * x, "both": both + 1}

    model = engine.load(b.module(), device="cpu")
    assert model.outputs[0].shape == ("a",)
    assert_same(list(model(x=X, y=X).values()), [2 * X * X, f32([2, 3, 2, 3])])
    with pytest.raises(engine.ShapeError, match=r'"y": expected float32\[2\], got float32\[3\]'):
        model(x=X, y=normal(3))


def test_a_declared_result_is_checked_when_only_the_run_can_tell():
    b = engine.Builder()

    @b.function(VECTOR, returns=PAIR)
    def main(x):
        return -x

    assert_same(machine(b).invoke("main", X), [-X])
    with pytest.raises(engine.ShapeError, match=r"expected float32\[2\], got float32\[3\]"):
        machine(b).invoke("main", normal(3))


def test_other_kinds_of_value_pass_through():
    class Token:
        pass

    engine.register_kind(Token, "tests.token")
    b = engine.Builder()
    (box,) = b.data("Box", Box=["string", "map", "tests.token", b.optional(PAIR), "closure"])

    @b.function("string", "map", "tests.token", b.optional(PAIR))
    def main(text, table, token, maybe):
        return box(text, table, token, maybe, b.closure(main, text))

    vm, token = machine(b), Token()
    (packed,) = vm.invoke("main", "a", {1: 2.0}, token, None)
    assert isinstance(packed, Tagged) and isinstance(packed.fields[4], Closure)
    assert packed.fields[:4] == ("a", {1: 2.0}, token, None)
    keys = ["string", "map", "tests.token", "optional", "closure"]
    assert list(map(type_key, packed.fields)) == keys
    with pytest.raises(engine.InputError, match=r"expected a tests\.token, got a string"):
        vm.invoke("main", "a", {}, "b", None)


def test_each_parameter_has_its_device(gpu):
    b = engine.Builder()

    @b.function(PAIR, PAIR, devices={"x": "cpu", "y": "CUDA"})
    def main(x, y):
        return x + y

    executable = engine.compile(b.module(), device="cpu")
    code = executable.code
    assert [code.devices[n] for n in code.functions[0].param_devices] == ["cpu", gpu]
    assert_same(engine.VirtualMachine(executable).invoke("main", X, X), [X + X])


@pytest.mark.parametrize("program", programs.PROGRAMS)
def test_a_module_is_saved_and_pickled(program, tmp_path):
    builder, calls = program()
    executable = engine.compile(builder.module(), device="cpu")
    executable.save(tmp_path / "module.engine")
    saved = engine.compile(tmp_path / "module.engine", device="cpu", plan_memory=False)
    for copy in (saved, pickle.loads(pickle.dumps(executable))):
        got, want = (engine.VirtualMachine(e).invoke(*calls[0]) for e in (copy, executable))
        assert_same(got, want)


def mistakes(b):
    nil, cons = b.data("List", Nil=[], Cons=[PAIR, "List"])

    @b.function(PAIR)
    def other(x):
        mistakes.leaked = x
        return x

    return {
        "takes 1 arguments, not 2": lambda x: other(x, x),
        r"'x' of 'other': expected float32\[2\], got int64": lambda x: other(x.cast(COUNT.dtype)),
        "has no arm for Cons": lambda x: b.match(nil(), {nil: lambda: x}),
        "expected tuple, got float32": lambda x: b.match(x, {nil: lambda: x}),
        "a field of Cons": lambda x: cons(x, x),
        "one branch has 1 results": lambda x: b.if_(
            ir.reduce("add", x, [0]) > 0, lambda: x, lambda: (x, x)
        ),
        "a value of another function": lambda x: x + mistakes.leaked,
        "carries 1 values, and gives 2": lambda x: b.loop(lambda _, v: (v, v), x, trips=3),
        "no such operator": lambda x: b.op("Absent", x),
        "must be a constant": lambda x: b.op("ReduceSum", x, x.cast(COUNT.dtype)),
        "'Tree' is not a type": lambda x: b.call(b.closure(other), x, returns="Tree"),
        "expected a value": lambda x: object(),
    }


@pytest.mark.parametrize("cause", mistakes(engine.Builder()))
def test_mistakes_are_named_while_building(cause):
    b = engine.Builder()
    b.function(PAIR)(mistakes(b)[cause])
    with pytest.raises(engine.EngineError, match=cause):
        b.module()


def test_recursion_must_declare_its_results():
    b = engine.Builder()

    @b.function(PAIR)
    def again(x):
        return again(x)

    with pytest.raises(engine.ModelError, match="must declare what it returns"):
        b.module()
    with pytest.raises(engine.ModelError, match="already a function 'again'"):
        b.function(PAIR)(again._body)


def tree_lstm_in_numpy(tree, weights):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    word, children = tree
    i, o, u, f = np.split(weights["embedding"][word] @ weights["w"] + weights["bias"], 4)
    states = [tree_lstm_in_numpy(child, weights) for child in children]
    more = np.split(sum((h for h, _ in states), np.zeros_like(i)) @ weights["u"], 3)
    memory = sigmoid(i + more[0]) * np.tanh(u + more[2])
    memory += sum(sigmoid(f + h @ weights["u_forget"]) * c for h, c in states)
    return sigmoid(o + more[1]) * np.tanh(memory), memory


def test_the_tree_lstm_takes_trees_of_any_shape(device):
    example = runpy.run_path(EXAMPLES / "tree_lstm.py")
    weights = example["random_weights"](vocabulary=9, width=7, hidden=5)
    model, chain = example["TreeLSTM"](weights, device=device), (1, [])
    for word in range(8):
        chain = (word, [chain])
    bush = example["random_tree"](12, np.random.default_rng(0), vocabulary=9)
    for tree in [(3, []), chain, (0, [(n, []) for n in range(6)]), bush]:
        assert_same(model(tree), tree_lstm_in_numpy(tree, weights)[0])


def test_greedy_decoding_stops_on_its_token(device):
    example = runpy.run_path(EXAMPLES / "greedy_decoding.py")
    model, complete = example["decoder"](device=device), example["complete"]
    assert complete(model, "the") == "the loop stops when it reads a full stop ."
    assert complete(model, "a") == "a full stop ."
    assert complete(model, "the", most=2) == "the loop stops"
    if device == "cpu":
        assert native_trip(model.executable.code)
        assert instructions(model.executable.code).count("Branch") == 1  # to grow the output
