"""The layers of com.microsoft that carry a state, against onnxruntime."""

import numpy as np
import pytest

from engine.errors import ModelError
from tests.engine.frontends.onnx.harness import (
    TRACED,
    assert_same,
    check,
    graph,
    i32,
    normal,
    oracle,
    run,
)


def linear(attributes, heads=(2, 2, 2), decays=1, tokens=3, window=()):
    q, k = (normal(2, tokens, count * 4, seed=n) / 2 for n, count in enumerate(heads[:2]))
    shared = heads[2]
    gates = [-abs(normal(2, tokens, shared * decays)), abs(normal(2, tokens, shared)) / 2]
    inputs = [q, k, normal(2, tokens, shared * 6), normal(*window, 2, shared, 4, 6), *gates]
    attributes = f"q_num_heads={heads[0]}, kv_num_heads={shared}{attributes}"
    return graph("LinearAttention", attributes, inputs, "y, state")


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(("heads", "decays"), [((4, 2, 2), 4), ((2, 2, 4), 1)])
def test_rules_and_shared_heads(rule, heads, decays):
    check(*linear(f', update_rule="{rule}"', heads, decays), executors=TRACED)


def test_compiled(device):
    check(*linear(", scale=0.3", (2, 2, 4)), executors=[device])


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_window_has_the_states_after_the_last_tokens(tokens):
    model, feed = linear(", state_window=2", tokens=tokens, window=[2])
    plain = oracle(linear("")[0])
    before, after = (
        plain({name: x[-1] if name == "x3" else x[:, :count] for name, x in feed.items()})
        for count in (max(tokens - 1, 1), tokens)
    )
    check(model, feed, want=[after[0], np.stack([before[1] * (tokens > 1), after[1]])])


def test_a_rule_needs_its_gates():
    with pytest.raises(ModelError, match="'gated_delta' needs decay"):
        run(*graph("LinearAttention", "q_num_heads=1, kv_num_heads=1", [normal(1, 2, 4)] * 3))


def test_the_gates():
    inputs = [normal(2, 3, 4), normal(4), normal(4, seed=1), normal(2, 3, 4, seed=1)]
    check(*graph("LinearAttentionGate", "", inputs, "decay, beta"), executors=TRACED)


STATE = normal(2, 4, 6, 8)


def delta_inputs(*lead, offsets=None, decays=()):
    q, k = (normal(*lead, 2, 8, seed=n) / 3 for n in range(2))
    gates = [-abs(normal(*lead, 4, *decays)), abs(normal(*lead, 4)) / 2]
    return [q, k, normal(*lead, 4, 6), offsets, *gates, STATE]


@pytest.mark.parametrize(
    ("attributes", "inputs"),
    [
        ("scale=0.5", delta_inputs(6)),
        ('update_rule="gated_delta"', delta_inputs(2, 3, decays=[8])),
        (
            'gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1',
            [normal(2, 3, 56), None, None, *delta_inputs(2, 3)[3:], normal(4), normal(4, seed=1)],
        ),
        ('gate_activation="kda"', [*delta_inputs(6, decays=[8]), normal(4), normal(32)]),
    ],
)
def test_gated_delta_net(attributes, inputs):
    check(*graph("GatedDeltaNet", attributes, inputs, "y, state"), executors=TRACED)


def test_a_ragged_batch_and_the_steps_that_it_captures():
    inputs = [*delta_inputs(7, offsets=i32([0, 5, 7])), None, None, i32([2, 2])]
    model, feed = graph("GatedDeltaNet", "state_update_capacity=2", inputs, "y, state, steps")
    check(model, feed)
    assert not run(model, feed | {"x9": i32([0, 2])})[2][0].any()


@pytest.mark.parametrize(
    ("attributes", "shape", "state"),
    [
        ('activation="silu", ndim=1, state_window=0', (2, 6, 5), (2, 6, 2)),
        ("dilation=2, channels_last=1", (2, 3, 2, 3), (2, 4, 2, 3)),
    ],
)
def test_a_causal_convolution(attributes, shape, state):
    inputs = [normal(*shape), normal(6, 1, 3), normal(6), normal(*state)]
    check(*graph("CausalConvWithState", attributes, inputs, "y, state"))


def test_a_window_of_a_convolutions_states():
    x, w, past = normal(2, 6, 2), normal(6, 1, 3), normal(3, 2, 6, 2)
    plain, feed = graph("CausalConvWithState", "", [x, w, None, past[-1]], "y, state")
    y, last = oracle(plain)(feed)
    want = [y, np.stack([0 * last, oracle(plain)(feed | {"x0": x[..., :1]})[1], last])]
    windowed = graph("CausalConvWithState", "state_window=3", [x, w, None, past], "y, state")
    check(*windowed, want=want, executors=TRACED)


def test_a_ragged_convolution():
    inputs = [
        normal(7, 6),
        normal(6, 1, 3),
        i32([0, 1, 7]),
        normal(6),
        normal(2, 6, 4),
        i32([3, 2]),
    ]
    attributes = 'activation="silu", dilation=2, state_update_capacity=3'
    check(*graph("VarlenCausalConvWithState", attributes, inputs, "y, state, steps"))


def test_a_ragged_convolution_whose_taps_change_with_each_token():
    x, w, past, changes, mask = (
        normal(3, 4),
        normal(4, 1, 2),
        normal(1, 4, 1),
        normal(3, 3, 2),
        normal(3, 1),
    )
    inputs = [x, w, i32([0, 3]), None, past, None, changes, mask]
    model, feed = graph(
        "VarlenCausalConvWithState", "group_size=2, delta_offset=1", inputs, "y, state"
    )
    own, earlier = changes.repeat(2, 2), np.concatenate([past[..., 0], x[:-1]])
    want = x * (w[:, 0, 1] + own[:, 1]) + earlier * (w[:, 0, 0] + own[:, 2]) * mask
    assert_same(run(model, feed)[0], want)
