"""The rotary embeddings and biases by distance of com.microsoft."""

import numpy as np
import pytest

from tests.engine.frontends.onnx.harness import (
    EXECUTORS,
    TRACED,
    check,
    f32,
    graph,
    i32,
    i64,
    normal,
    run,
    steps,
)

ANGLES = [np.cos(normal(12, 8)), np.sin(normal(12, 8))]


@pytest.mark.parametrize("positions", [i64([2]), i64([[0, 5, 2], [11, 1, 1]])])
@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("interleaved=0", (2, 3, 32)),
        ("interleaved=1", (2, 2, 3, 16)),
        ("num_heads=2, rotary_embedding_dim=16", (2, 3, 48)),
    ],
)
def test_rotary_embedding(attributes, shape, positions):
    check(*graph("RotaryEmbedding", attributes, [normal(*shape), positions, *ANGLES]))


@pytest.mark.parametrize(
    "attributes", ["mrope_layout=0", "mrope_layout=1, interleaved=1, scale=0.5"]
)
def test_multimodal_rotary_embedding(attributes):
    inputs = [normal(2, 3, 32), i64(steps(3, 2, 3) % 12), *ANGLES]
    check(*graph("MRotaryEmbedding", "mrope_section=[5, 2, 1], num_heads=2, " + attributes, inputs))


def test_gemma_rotary_embedding():
    angles, parts = normal(2, 3, 4), [normal(2, 5, 3, 4, seed=n) for n in range(4)]
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    want = [parts[n] * cos + parts[n + 1] * sin for n in (0, 2)]
    check(*graph("GemmaRotaryEmbedding", "", [angles, *parts], "q, k"), want=want, executors=TRACED)


@pytest.mark.parametrize(
    ("both", "buckets"),
    [  # Those of transformers' T5 for keys 9 before a query to 2 after it.
        (0, [6, 6, 5, 5, 4, 4, 3, 2, 1, 0, 0, 0]),
        (1, [3, 3, 3, 3, 2, 2, 2, 2, 1, 0, 5, 6]),
    ],
)
def test_relative_position_bias(both, buckets):
    table, attributes = (
        f32(np.arange(16)).reshape(8, 2),
        f"max_distance=16, is_bidirectional={both}",
    )
    model, feed = graph("RelativePositionBias", attributes, [table, i64(12), i64(12)])
    for executor in EXECUTORS:
        (y,) = run(model, feed, executor=executor)
        assert y.shape == (1, 2, 12, 12)
        assert y[0, 0, 9].tolist() == (y[0, 1, 9] - 8).tolist() == buckets


def test_gated_relative_position_bias():
    inputs = q, shift, bias, w, b, gains = [
        normal(*shape) for shape in [(2, 3, 8), (8,), (1, 2, 3, 3), (4, 6), (6,), (1, 2, 1, 1)]
    ]
    sums = ((q + shift).reshape(2, 3, 2, 4).swapaxes(1, 2) @ w + b).reshape(2, 2, 3, 2, 3).sum(-1)
    update, reset = np.split(1 / (1 + np.exp(-sums)), 2, -1)
    want = [(update * (reset * gains - 1) + 2) * bias]
    packed = [q.reshape(6, 8), *inputs[1:], i32([[0, 1, 2], [3, 4, 5]])]
    for each in (inputs, packed):
        check(*graph("GatedRelativePositionBias", "num_heads=2", each), want=want, executors=TRACED)
