"""The attention operators of com.microsoft, against onnxruntime."""

import numpy as np
import pytest

from engine.errors import RunError, UnsupportedError
from tests.engine.frontends.onnx.harness import check, i64, normal, run


def i32(values):
    return np.array(values, np.int32)


def graph(operator, attributes, inputs, outputs="y"):
    """The text and the feed of a node whose inputs are arrays, or None, with every size free."""
    feed = {f"x{n}": array for n, array in enumerate(inputs) if array is not None}
    declared = ", ".join(
        f"{a.dtype.name.replace('float32', 'float')}[{','.join('?' * a.ndim)}] {name}"
        for name, a in feed.items()
    )
    names = ", ".join('""' if array is None else f"x{n}" for n, array in enumerate(inputs))
    call = f"com.microsoft.{operator}<{attributes}>({names})"
    return f"g ({declared}) => ({outputs}) {{ {outputs} = {call} }}", feed


MASKS = [None, i32([3, 2]), i32([3, 3, 1, 0]), i32([[1, 1, 0], [1, 0, 1]])]
MASKS.append(i32(np.tril(np.ones((2, 3, 3)))))


@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask):
    inputs = [normal(2, 3, 8), normal(8, 24) / 3, normal(24), mask, None, normal(1, 2, 3, 3)]
    check(*graph("Attention", "num_heads=2", inputs))


def test_attention_with_a_past_and_with_wider_values():
    inputs = [normal(2, 3, 8), normal(8, 24) / 3, normal(24), None, normal(2, 2, 2, 5, 4)]
    check(*graph("Attention", "num_heads=2, unidirectional=1, scale=0.3", inputs, "y, present"))
    inputs = [normal(2, 3, 8), normal(8, 20) / 3, normal(20)]
    check(*graph("Attention", "num_heads=2, qkv_hidden_sizes=[4, 4, 12]", inputs))


Q, K, V = (normal(2, 3, 8, seed=seed) for seed in range(3))
PAST = [normal(2, 2, 5, 4, seed=seed) for seed in range(2)]


@pytest.mark.parametrize(
    ("attributes", "inputs", "outputs"),
    [
        ("", [Q, normal(2, 5, 8), normal(2, 5, 12), normal(28)], "y"),
        ("", [Q, K, V, None, MASKS[1]], "y"),
        (", scale=0.2", [Q, K, V, None, MASKS[3], normal(2, 2, 3, 3)], "y"),
        (", unidirectional=1", [Q, K, V], "y"),
        (", unidirectional=1", [Q, K, V, normal(24), None, None, *PAST], "y, k, v"),
        ("", [Q, *PAST], "y"),
    ],
)
def test_multi_head_attention(attributes, inputs, outputs):
    check(*graph("MultiHeadAttention", "num_heads=2" + attributes, inputs, outputs))


def test_packed_inputs_mean_what_separate_ones_do():
    want = run(*graph("MultiHeadAttention", "num_heads=2", [Q, K, V]))
    heads = [x.reshape(2, 3, 2, 4) for x in (Q, K, V)]
    for inputs in ([np.stack(heads, 3)], [Q, np.stack(heads[1:], 3)]):
        check(*graph("MultiHeadAttention", "num_heads=2", inputs), want=want)


ANGLES = [np.cos(normal(12, 8)), np.sin(normal(12, 8))]


def grouped(attributes, last, tokens, past, more=(), packed=False, outputs="y, k, v"):
    batch = len(last)
    q, k, v = (normal(batch, tokens, heads * 16, seed=n) for n, heads in enumerate([4, 2, 2]))
    new = [np.concatenate([q, k, v], 2), None, None] if packed else [q, k, v]
    caches = [normal(batch, 2, past, 16, seed=n) if past else None for n in range(2)]
    for cache in caches[: 2 * bool(past)]:
        for sample, end in zip(cache, last):
            sample[:, max(end + 1 - tokens, 0) :] = 0
    inputs = [*new, *caches, i32(last), i32([max(last) + 1]), *more]
    return graph("GroupQueryAttention", "num_heads=4, kv_num_heads=2" + attributes, inputs, outputs)


@pytest.mark.parametrize(
    ("last", "tokens", "past"),
    [([3, 3], 4, 0), ([5, 5], 1, 5), ([6, 2], 1, 9), ([6], 3, 4), ([3, 3], 4, 9)],
    ids=["prompt", "step", "ragged step", "second prompt", "prompt into a buffer"],
)
@pytest.mark.parametrize(
    ("attributes", "more", "packed"),
    [
        ("", [], False),
        (", do_rotary=1, local_window_size=2", ANGLES, True),
        (", do_rotary=1, rotary_interleaved=1, softcap=2.0, scale=0.4", ANGLES, False),
        (", smooth_softmax=1", [], False),
        ("", [None, None, None, None, normal(4)], False),
    ],
)
def test_group_query_attention(attributes, more, packed, last, tokens, past):
    check(*grouped(attributes, last, tokens, past, more, packed))


def test_group_query_attention_with_positions_a_bias_and_no_causality():
    more = [*ANGLES, i64([[7], [1]]), normal(2, 4, 1, 6)]
    check(*grouped(", do_rotary=1", [5, 5], 1, 5, more))
    check(*grouped(", causal=0", [3, 3], 4, 0))


@pytest.mark.parametrize("mode", [1, 2])
def test_group_query_attention_shows_its_scores(mode):
    check(*grouped(f", qk_output={mode}, softcap=2.0", [3, 3], 4, 0, outputs="y, k, v, qk"))


def test_lengths_that_the_cache_cannot_have():
    with pytest.raises(RunError, match="more tokens than the past has"):
        run(*grouped("", [8], 1, 4))
    with pytest.raises(RunError, match="outside total_sequence_length"):
        run(*grouped("", [4, -3], 1, 4))


def test_a_quantised_cache_is_refused():
    with pytest.raises(UnsupportedError, match="k_scale"):
        run(*grouped("", [4], 1, 4, [None] * 5 + [normal(1)]))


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
