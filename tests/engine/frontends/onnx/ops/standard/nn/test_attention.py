"""Attention with free sizes, which ONNX's own cases all fix."""

import numpy as np
import pytest

from engine.errors import ModelError, RunError, ShapeError
from tests.engine.frontends.onnx.harness import Interpreted, check, i64, normal, run

CACHED = """g (float[B,S,16] q, float[B,S,8] k, float[B,S,8] v, bool[B,1,S,T] mask,
               float[B,2,P,4] past_k, float[B,2,P,4] past_v) => (y, all_k, all_v) {
    y, all_k, all_v = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(
        q, k, v, mask, past_k, past_v) }"""


def cached(batch, new, past, keys=None):
    mask = normal(batch, 1, new, keys or new + past) > -1
    mask[..., 0] = True
    feed = {"q": normal(batch, new, 16), "mask": mask}
    feed |= {name: normal(batch, new, 8, seed=n) for n, name in enumerate("kv")}
    return feed | {f"past_{name}": normal(batch, 2, past, 4, seed=n) for n, name in enumerate("kv")}


def test_one_variant_serves_a_prompt_and_every_step():
    feeds = [cached(2, 3, 4), cached(1, 1, 7), cached(1, 1, 1)]
    check(CACHED, feeds, 24)
    model = Interpreted(CACHED, 24)
    for feed in feeds:
        model(feed)
    assert len(model.modules) == 1


def test_a_mask_that_is_too_long():
    with pytest.raises(ShapeError, match="mask is longer"):
        run(CACHED, cached(1, 2, 2, keys=5), 24)


def test_free_counts_and_sizes_of_heads():
    text = """g (float[B,H,S,D] q, float[B,G,T,D] k, float[B,G,T,E] v) => (y) {
        y = Attention(q, k, v) }"""
    feeds = [
        {"q": normal(2, 6, 3, d), "k": normal(2, g, 5, d), "v": normal(2, g, 5, 2)}
        for g, d in [(6, 4), (2, 7), (1, 1)]
    ]
    check(text, feeds, 23)
    with pytest.raises(ShapeError, match="6 query heads cannot share 4"):
        run(text, feeds[0] | {"k": normal(2, 4, 5, 4), "v": normal(2, 4, 5, 2)}, 23)


def test_half_a_past_is_invalid():
    text = """g (float[1,1,2,4] x) => (y) { y = Attention(x, x, x, "", x) }"""
    with pytest.raises(ModelError, match="together"):
        run(text, {"x": normal(1, 1, 2, 4)}, 23)


def test_rotary_positions_are_checked():
    text = """g (float[B,2,S,8] x, int64[B,S] at) => (y) { y = RotaryEmbedding(x, cos, sin, at) }"""
    weights = {"cos": np.cos(normal(5, 4)), "sin": np.sin(normal(5, 4))}
    check(text, {"x": normal(1, 2, 3, 8), "at": i64([[4, 0, 2]])}, 23, weights)
    with pytest.raises(RunError, match="out of range"):
        run(text, {"x": normal(1, 2, 1, 8), "at": i64([[5]])}, 23, weights)
