"""The attention operators of com.microsoft, against onnxruntime."""

import numpy as np
import pytest

from engine.errors import RunError, ShapeError
from tests.engine.frontends.onnx.harness import (
    EXECUTORS,
    TRACED,
    Fixed,
    check,
    f32,
    graph,
    i32,
    i64,
    normal,
    oracle,
    run,
    steps,
)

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


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_cache_that_is_a_buffer_means_what_a_growing_one_does(tokens):
    new = [x[:, :tokens].copy() for x in (Q, K, V)]
    short = [past[:, :, :2].copy() for past in PAST]
    attributes, outputs = "num_heads=2, unidirectional=1", "y, k, v"
    model, feed = graph("MultiHeadAttention", attributes, [*new, None, None, None, *short], outputs)
    y, *caches = oracle(model)(feed)
    want = [y, *(np.pad(x, [(0, 0), (0, 0), (0, 3 - tokens), (0, 0)]) for x in caches)]
    inputs = [*new, None, None, None, *PAST, i32([2])]
    check(*graph("MultiHeadAttention", attributes, inputs, outputs), want=want)
    for length in (-1, 5):
        with pytest.raises(ShapeError, match=f"a past of {length} does not fit a cache of 5"):
            run(*graph("MultiHeadAttention", attributes, [*inputs[:-1], i32([length])]))


def in_place(model, feed, caches):
    """What onnxruntime gives when each of these inputs is also the memory of an output."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    for output, name in zip("kv", caches):
        binding.bind_ortvalue_output(output, values[name])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("operator", ["MultiHeadAttention", "DecoderMaskedMultiHeadAttention"])
def test_beams_read_one_anothers_caches(operator):
    new, beams = [x[:, :1].copy() for x in (Q, K, V)], i32([[[1, 0, 1, 0, 0], [0, 0, 1, 0, 0]]])
    pasts = [past * (np.arange(5) < 3)[:, None] for past in PAST]
    attributes, mask = "num_heads=2", i32([[1, 0, 1, 1], [1, 1, 1, 1]])
    inputs, caches = [*new, None, None, None, *pasts, i32([3]), beams], ["x6", "x7"]
    if operator != "MultiHeadAttention":
        inputs = [*new, mask, None, *pasts, i32([3]), i32([2]), beams, normal(24)]
        attributes, caches = attributes + ", past_present_share_buffer=1", ["x5", "x6"]
    model, feed = graph(operator, attributes, inputs, "y, k, v")
    check(model, feed, want=in_place(model, feed, caches))


def test_self_attention_with_a_buffer():
    weights, past = [normal(2, 1, 8), normal(8, 24) / 3, normal(24)], np.stack(PAST)
    model, feed = graph(
        "Attention", "num_heads=2", [*weights, None, past[..., :4, :].copy()], "y, p"
    )
    want, inputs = oracle(model)(feed), [*weights, None, past, None, i32([4])]
    for operator in ("Attention", "DecoderMaskedSelfAttention"):
        shared = graph(operator, "num_heads=2, past_present_share_buffer=1", inputs, "y, p")
        check(*shared, want=want, executors=TRACED)


def test_the_masks_of_other_providers_mean_what_plain_ones_do():
    inputs = [normal(2, 3, 8), normal(8, 24) / 3, normal(24)]
    longest = i32(np.tril(np.ones((2, 1, 5, 5))))
    for mask, plain in ((longest, MASKS[4]), (i32([3, 2, 0, 3, 6, 0, 3, 6]), MASKS[1])):
        model, feed = graph("Attention", "num_heads=2", [*inputs, plain])
        want = oracle(model)(feed)
        check(*graph("Attention", "num_heads=2", [*inputs, mask]), want=want, executors=TRACED)
    with pytest.raises(ShapeError, match="a mask of 3 does not suit a batch of 2"):
        run(*graph("Attention", "num_heads=2", [*inputs, i32([3, 3, 3])]))


def test_attention_rotates_as_gpt_neox_does():
    angles = np.arange(3)[:, None] / 10000 ** (np.arange(2) / 2)
    text = """g (float[2,3,8] x) => (y) { all = MatMul(x, w)
        a, b, v = Split <axis = 2, num_outputs = 3> (all)
        q = com.microsoft.RotaryEmbedding(a, first, cos, sin)
        k = com.microsoft.RotaryEmbedding(b, first, cos, sin)
        y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, v) }"""
    weights = {"w": normal(8, 24), "cos": f32(np.cos(angles)), "sin": f32(np.sin(angles))}
    want = oracle(text, weights=weights | {"first": i64([0])})({"x": Q})
    check(*graph("Attention", "num_heads=2, do_rotary=1", [Q, weights["w"]]), want=want)


@pytest.mark.parametrize(("dtype", "columns"), [(np.int8, [24]), (np.uint8, [])])
def test_quantised_attention(dtype, columns):
    scales, zeros = f32(abs(normal(*columns)) / 300), np.array(steps(*columns, dtype=dtype))
    inputs = [steps(2, 3, 8), Fixed(steps(8, 24, dtype=dtype) // 2), Fixed(normal(24)), f32(0.01)]
    inputs += [Fixed(scales), i32([8, 6]), np.array(120, np.uint8), Fixed(zeros), np.stack(PAST)]
    check(*graph("QAttention", "num_heads=2, unidirectional=1", inputs, "y, present"))


def test_a_packed_batch_gives_what_a_padded_one_does(device):
    text = """g (float[b,s,8] x, int32[b] n) => (y, z, order, offsets, most) {
        rows, order, offsets, most = com.microsoft.RemovePadding(x, n)
        a = com.microsoft.PackedAttention <num_heads = 2> (rows, w, bias, order, offsets)
        b = com.microsoft.PackedMultiHeadAttention <num_heads = 2>
            (rows, rows, rows, bias, order, offsets)
        y = com.microsoft.RestorePadding(a, order)
        z = com.microsoft.RestorePadding(b, order) }"""
    padded = """g (float[b,s,8] x, int32[b] n) => (y, z) {
        y = com.microsoft.Attention <num_heads = 2> (x, w, bias, n)
        z = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x, bias, n) }"""
    weights, feed = {"w": normal(8, 24) / 3, "bias": normal(24)}, {"x": Q, "n": i32([2, 3])}
    want = oracle(padded, weights=weights)(feed)
    want[0][0, 2] = want[1][0, 2] = 0
    want += [i32([[0, 1, 3], [4, 5, 2]]), i32([0, 2, 5]), i32([3])]
    check(text, feed, weights=weights, want=want, executors=[*TRACED, device])


@pytest.mark.parametrize("offsets", [[0, 4, 2, 5], [1, 2, 3, 5], [0, 2, 3, 9]])
@pytest.mark.parametrize("executor", EXECUTORS)
def test_cumulative_lengths_are_checked(offsets, executor):
    inputs = [*[normal(5, 8)] * 3, None, i32(np.zeros((3, 4))), i32(offsets)]
    with pytest.raises(RunError, match=r"must rise from 0|out of range"):
        run(*graph("PackedMultiHeadAttention", "num_heads=2", inputs), executor=executor)
