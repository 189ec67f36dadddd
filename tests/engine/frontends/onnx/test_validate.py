"""An invalid model is refused by name, and the stated limits hold."""

import pytest
from onnx import TensorProto, helper

import engine
from engine.frontends.onnx.protos import MAX_NESTING
from engine.frontends.onnx.validate import MAX_NODES
from tests.engine.samples import proto


def load(model):
    return engine.load(model, executor="interpreter")


def graph(body, opset=21):
    return proto(f"g (float[2] x) => (float[2] y) {{ {body} }}", opset=opset)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Neg(b)  b = Neg(a)  y = Add(a, x)", r'node "[ab]" \(Neg\): it is part of a cycle'),
        ("y = Neg(y)", "cycle"),
        ("y = Add(x, ghost)", "nothing makes its input 'ghost'"),
        ("z = Neg(x)", "nothing makes the output 'y'"),
        ("y = Neg(x)  y = Abs(x)", "'y' is made twice"),
        ("y = Add(x)", "it has 1 inputs, and needs 2"),
        ("y = Neg(x, x)", "takes at most 1"),
        ("y = Relu <slope = 1.0> (x)", "there is no attribute 'slope'"),
        ('y = LeakyRelu <alpha = "big"> (x)', "'alpha' must be of type FLOAT, not STRING"),
        ("y = Cast(x)", "its attribute 'to' is missing"),
        ("y = Cast <to = 999> (x)", "999"),
        ("i = Cast <to = 7> (x)  y = Softmax(i)", "'i' must hold floats, not int64"),
        ("s = Cast <to = 8> (x)  y = Abs(s)", "must hold floats or whole numbers, not string"),
        ("y = Xor(x, x)", "'x' must be a bool, not float32"),
        ("y = Softmax <axis = 5> (x)", r'node "y" \(Softmax\).*5'),
    ],
)
def test_an_invalid_graph(body, message):
    with pytest.raises(engine.ModelError, match=message):
        load(graph(body))


def test_nodes_may_come_in_any_order():
    assert load(graph("y = Neg(a)  a = Abs(x)"))(x=[-1, 2])["y"].tolist() == [-1, -2]


def test_every_unsupported_node_is_listed_in_one_error():
    model = graph("a = own.First(x)  i = Cast <to = 7> (x)  b = own.Second(i, x)  y = Add(a, b)")
    with pytest.raises(engine.UnsupportedError) as caught:
        load(model)
    assert str(caught.value).splitlines()[1:] == [
        "  First (domain own, opset 1)",
        '    node "a" on (float32)',
        "  Second (domain own, opset 1)",
        '    node "b" on (int64, float32)',
    ]


def test_an_opset_from_the_future():
    with pytest.raises(engine.UnsupportedError, match="opset 999"):
        load(graph("y = Neg(x)", opset=999))


def test_weights_that_do_not_fill_their_shape():
    model = graph("y = Add(x, w)")
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[2], raw_data=b"1234")
    with pytest.raises(engine.ModelError, match="the tensor 'w' cannot be read"):
        load(model)


def with_functions(count, calls):
    """`F0` is called once. Each function calls the next `calls` times, and the last negates."""
    model = graph("y = own.F0(x)")
    for n in range(count):
        kind, domain = (f"F{n + 1}", "own") if n + 1 < count else ("Neg", "")
        nodes = [
            helper.make_node(kind, [f"v{k}"], [f"v{k + 1}"], domain=domain) for k in range(calls)
        ]
        ends = ["v0"], [f"v{calls}"]
        model.functions.append(
            helper.make_function("own", f"F{n}", *ends, nodes, model.opset_import)
        )
    return model


def test_the_limit_on_nesting():
    assert load(with_functions(MAX_NESTING, 1))(x=[1, 2])["y"].tolist() == [-1, -2]
    with pytest.raises(engine.ModelError, match=f"nest more than {MAX_NESTING} deep"):
        load(with_functions(MAX_NESTING + 1, 1))


def test_the_limit_on_expansion():
    with pytest.raises(engine.ModelError, match=f"over {MAX_NODES} nodes"):
        load(with_functions(30, 10))


def test_a_function_that_calls_itself():
    model = with_functions(3, 1)
    model.functions[1].node[0].op_type = "F0"
    with pytest.raises(engine.ModelError, match="'F0' calls itself"):
        load(model)
