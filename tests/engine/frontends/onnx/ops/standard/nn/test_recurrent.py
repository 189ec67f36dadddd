"""RNN, GRU and LSTM, against onnxruntime."""

import numpy as np
import pytest

import engine
from devices.segment import Launch
from tests.engine.frontends.onnx.harness import normal, oracle
from tests.engine.vm.harness import check, instructions, load, native_trip

GATES, WIDTH, HIDDEN = {"RNN": 1, "GRU": 3, "LSTM": 4}, 5, 6


def layer(kind, attributes="", directions=1, plain=False):
    """The text and the weights. Unless `plain`, it takes lengths and initial states."""
    rows, is_lstm = GATES[kind] * HIDDEN, kind == "LSTM"
    shapes = {"w": (rows, WIDTH), "r": (rows, HIDDEN), "b": (2 * rows,), "p": (3 * HIDDEN,)}
    weights = {name: normal(directions, *shape) / 2 for name, shape in shapes.items()}
    inputs, operands = "", ""
    if not plain:
        inputs = ", int32[N] n, float[?,?,?] h" + ", float[?,?,?] c" * is_lstm
        operands = ", b, n, h" + ", c, p" * is_lstm
    outputs = "y, yh" + ", yc" * is_lstm
    text = f"""g (float[?,?,{WIDTH}] x{inputs}) => ({outputs}) {{
        {outputs} = {kind} <hidden_size = {HIDDEN}{attributes}> (x, w, r{operands}) }}"""
    return text, weights


def feed_for(kind, lengths, directions=1):
    feed = {"x": normal(4, len(lengths), WIDTH), "n": np.array(lengths, np.int32)}
    for seed, name in enumerate("hc" if kind == "LSTM" else "h"):
        feed[name] = normal(directions, len(lengths), HIDDEN, seed=seed)
    return feed


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", ', activations = ["LeakyRelu", "Softsign"], activation_alpha = [0.3, 0.0]'),
        ("GRU", ", clip = 0.8"),
        ("GRU", ", linear_before_reset = 1"),
        ("LSTM", ", clip = 0.8"),
        ("LSTM", ", input_forget = 1"),
    ],
)
def test_both_directions_with_lengths(kind, attributes):
    text, weights = layer(kind, f', direction = "bidirectional"{attributes}', 2)
    check(text, [feed_for(kind, n, 2) for n in ([4, 2, 1], [3], [0, 4])], weights=weights)


def test_activations_take_their_parameters_in_turn():
    attributes = """, activations = ["HardSigmoid", "ScaledTanh", "Affine"],
        activation_alpha = [0.3, 0.7, 1.2], activation_beta = [0.4, 0.9, 0.1]"""
    text, weights = layer("LSTM", attributes)
    check(text, [feed_for("LSTM", [4, 3])], weights=weights)


def test_an_lstm_on_each_device(device):
    text, weights = layer("LSTM", ', direction = "reverse"', plain=True)
    check(text, [{"x": normal(n, 2, WIDTH)} for n in (3, 1)], weights=weights, device=device)


def test_batch_first_is_the_same_layer_transposed():
    text, weights = layer("GRU", ', direction = "bidirectional"', 2)
    feed = feed_for("GRU", [4, 2, 3], 2)
    y, h = oracle(text, weights=weights)(feed)
    swapped = feed | {name: feed[name].swapaxes(0, 1) for name in "xh"}
    want = [[y.transpose(2, 0, 1, 3), h.swapaxes(0, 1)]]
    check(
        text.replace("hidden_size", "layout = 1, hidden_size"),
        [swapped],
        weights=weights,
        want=want,
    )


@pytest.mark.parametrize(("kind", "products"), [("RNN", 1), ("GRU", 2), ("LSTM", 1)])
def test_the_steps_are_native_and_the_inputs_are_projected_before_them(kind, products):
    text, weights = layer(kind, plain=True)
    code = load(text, weights=weights).executable.code
    kinds = [step.kernel.kind for step in native_trip(code) if isinstance(step, Launch)]
    assert instructions(code).count("RunSegment") == 1
    assert kinds.count("matmul") == products and len(kinds) <= 7


def test_bad_lengths_and_shapes_are_named():
    text, weights = layer("GRU")
    model = load(text, weights=weights)
    with pytest.raises(engine.RunError, match="a sequence length is out of range"):
        model(feed_for("GRU", [5]))
    with pytest.raises(engine.ShapeError, match="an initial state"):
        model(feed_for("GRU", [4]) | {"h": normal(1, 2, HIDDEN)})
    with pytest.raises(engine.ShapeError, match="axis 1 of W"):
        load(text.replace("GRU", "RNN"), weights=weights)
