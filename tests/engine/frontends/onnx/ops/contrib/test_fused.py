"""The fused norms, activations and products of com.microsoft, against onnxruntime."""

import numpy as np
import pytest

from engine.errors import RunError, ShapeError
from tests.engine.frontends.onnx.harness import check, normal, oracle, run

X = normal(2, 3, 8)
VECTORS = {name: normal(8, seed=seed) for seed, name in enumerate(["gamma", "beta", "bias"])}


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    "call",
    [
        "SkipLayerNormalization(x, skip, gamma)",
        "SkipLayerNormalization<epsilon=0.1>(x, skip, gamma, beta, bias)",
        "SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, gamma, bias)",
    ],
)
def test_skip_norms(call, skip):
    text = f'g (float[B,S,8] x) => (y, total) {{ y, "", "", total = com.microsoft.{call} }}'
    check(text, {"x": X}, weights=VECTORS | {"skip": normal(*skip, seed=1)})


@pytest.mark.parametrize(
    "call",
    [
        "com.microsoft.Gelu(x)",
        "com.microsoft.BiasGelu(x, bias)",
        "com.microsoft.FastGelu(x)",
        "com.microsoft.FastGelu(x, bias)",
        "com.microsoft.QuickGelu<alpha=1.3>(x)",
        "SimplifiedLayerNormalization<epsilon=0.01>(x, gamma)",
    ],
)
def test_row_functions(call):
    check(f"g (float[B,S,8] x) => (y) {{ y = {call} }}", {"x": X}, weights=VECTORS)


@pytest.mark.parametrize(
    ("call", "spelled_out"),
    [
        (
            "BiasSplitGelu(x, bias)",
            "t = Add(x, bias) a, b = Split<axis=2, num_outputs=2>(t) c = Gelu(b) y = Mul(a, c)",
        ),
        (
            "GemmFastGelu(x, w, bias)",
            't = MatMul(x, w) u = Add(t, bias) y = Gelu<approximate="tanh">(u)',
        ),
    ],
)
def test_gelus_that_onnxruntime_has_only_on_gpus(call, spelled_out):
    weights = VECTORS | {"w": normal(8, 8)}
    want = oracle(f"g (float[B,S,8] x) => (y) {{ {spelled_out} }}", weights=weights)({"x": X})
    text = f"g (float[B,S,8] x) => (y) {{ y = com.microsoft.{call} }}"
    check(text, {"x": X}, weights=weights, want=want)


EMBED = """g (int32[B,S] ids, int32[B,S] kinds, int32[B,S] mask) => (y, lengths, total) {{
    y, lengths, total = com.microsoft.EmbedLayerNormalization({}) }}"""
TABLES = VECTORS | {"words": normal(9, 8), "places": normal(4, 8), "segments": normal(2, 8)}


def tokens(length, word=5):
    ids = np.arange(2 * length, dtype=np.int32).reshape(2, length) % 3
    return {"ids": ids + word, "kinds": ids % 2, "mask": (ids < 3).astype(np.int32)}


@pytest.mark.parametrize(
    "inputs",
    [
        "ids, kinds, words, places, segments, gamma, beta, mask",
        'ids, "", words, places, "", gamma, beta',
        "ids, kinds, words, places, segments, gamma, beta, mask, kinds",
    ],
)
def test_embedding(inputs):
    check(EMBED.format(inputs), [tokens(4), tokens(1)], weights=TABLES)


@pytest.mark.parametrize("feed", [tokens(5), tokens(3, word=-1), tokens(3, word=7)])
def test_embedding_refuses_what_its_tables_lack(feed):
    with pytest.raises(RunError, match="out of range"):
        run(EMBED.format('ids, "", words, places, "", gamma, beta'), feed, weights=TABLES)


@pytest.mark.parametrize(
    ("attributes", "a", "b"),
    [
        ("alpha=0.5, transB=1", (2, 3, 4), (2, 5, 4)),
        ("transA=1", (2, 4, 3), (1, 4, 5)),
        ("transBatchA=1, transBatchB=1, transB=1", (3, 2, 4), (5, 2, 4)),
    ],
)
def test_fused_matmul(attributes, a, b):
    text = f"""g (float[?,?,?] a, float[?,?,?] b) => (y) {{
        y = com.microsoft.FusedMatMul<{attributes}>(a, b) }}"""
    check(text, {"a": normal(*a), "b": normal(*b)})


def packed(k, bits):
    rng, blocks = np.random.default_rng(k), -(-k // 16)
    return {
        "b": rng.integers(0, 256, (6, blocks, 2 * bits), np.uint8),
        "scales": normal(6 * blocks) / 2**bits,
        "zeros": rng.integers(0, 256, 6 * -(-blocks * bits // 8), np.uint8),
        "float_zeros": normal(6 * blocks),
        "groups": rng.integers(0, blocks, k, np.int32),
        "bias": normal(6),
    }


N_BITS = """g (float[B,S,K] a) => (y) {{
    y = com.microsoft.MatMulNBits<K={}, N=6, bits={}, block_size=16>(a, b, scales{}) }}"""


@pytest.mark.parametrize(
    ("k", "bits", "more"),
    [
        (32, 4, ""),
        (40, 4, ', zeros, "", bias'),
        (40, 4, ", float_zeros"),
        (48, 4, ", float_zeros, groups"),
        (40, 8, ", zeros"),
        (80, 2, ", zeros"),
    ],
)
def test_packed_weights(k, bits, more):
    check(N_BITS.format(k, bits, more), {"a": normal(2, 3, k)}, weights=packed(k, bits))


def test_packed_weights_that_are_too_short():
    with pytest.raises(ShapeError, match="fewer than 64"):
        run(N_BITS.format(64, 4, ""), {"a": normal(1, 1, 64)}, weights=packed(32, 4))
