"""The filters against their definitions, and where the options come from."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import engine
from engine.generation.options import Options
from engine.generation.sampling import Sampler, candidates
from tests.language_models import write_json, write_reciter


def by_sorting(logits, options):
    order = np.argsort(-logits)[: options.top_k or None]
    chances = np.exp((logits[order] - logits.max()).astype(np.float64) / options.temperature)
    chances /= chances.sum()
    kept = (np.cumsum(chances) - chances < options.top_p) & (chances >= options.min_p * chances[0])
    kept[0] = True
    whole = np.zeros(len(logits))
    whole[order[kept]] = chances[kept] / chances[kept].sum()
    return whole


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.integers(0, 999),
    st.sampled_from([0.05, 0.7, 1, 5]),
    st.sampled_from([0, 2, 40, 500]),
    st.sampled_from([0, 0.3, 0.9, 1]),
    st.sampled_from([0, 0.05, 1]),
)
def test_the_filters_keep_what_a_full_sort_would(seed, temperature, top_k, top_p, min_p):
    logits = 3 * np.random.default_rng(seed).standard_normal(300, np.float32)
    options = Options(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    tokens, weights = candidates(logits, options)
    chances = np.bincount(tokens, weights / weights.sum(), len(logits))
    np.testing.assert_allclose(chances, by_sorting(logits, options), atol=1e-5)


def test_draws_follow_the_chances():
    sampler = Sampler(Options(do_sample=True, seed=0), [0])
    logits = np.array([*np.log([0.1, 0.6, 0.3]), -np.inf], np.float16)
    counts = np.bincount([sampler.choose(logits) for _ in range(3000)])
    np.testing.assert_allclose(counts / 3000, [0.1, 0.6, 0.3], atol=0.03)


def test_the_penalty_covers_the_prompt_and_the_new_tokens_once_each():
    sampler, logits = Sampler(Options(repetition_penalty=2), [0, 0]), np.float32([4, 3, 1.9])
    assert [sampler.choose(logits) for _ in range(3)] == [1, 0, 0]
    assert Sampler(Options(repetition_penalty=2), [0]).choose(np.float32([-1, -1.5])) == 1
    assert logits[0] == 4


def test_a_nan_is_an_error_unless_it_is_to_be_removed():
    assert Sampler(Options(remove_invalid_values=True), [0]).choose(np.float32([-1, np.nan])) == 1
    with pytest.raises(engine.RunError, match="logit of nan"):
        Sampler(Options(), [0]).choose(np.float32([1, np.nan]))


def test_defaults_come_from_the_models_files(tmp_path):
    def tokens(defaults, **options):
        write_json(write_reciter(tmp_path, [*b"abc"]) / "generation_config.json", defaults)
        return list(engine.Generator(tmp_path, device="cpu").tokens([0], **options))

    assert tokens({"temperature": 9, "eos_token_id": [ord("c"), 5]}) == [*b"ab"]
    sampled = {"do_sample": True, "temperature": 9, "max_new_tokens": 6}
    first = tokens(sampled, seed=1)
    assert len(first) == 6 and first == tokens(sampled, seed=1) != tokens(sampled, seed=2)
    assert tokens(sampled, temperature=0) == tokens(sampled | {"min_p": 1}) == [*b"abc"]
    assert tokens({}, top_p=0.99, seed=1, max_new_tokens=3) != [*b"abc"]
    with pytest.raises(engine.ModelError, match=r"generation_config\.json: top_p"):
        tokens({"top_p": "high"})


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 1.5},
        {"top_p": 2},
        {"min_p": "0.1"},
        {"repetition_penalty": 0},
        {"max_new_tokens": True},
        {"seed": -1},
        {"stop_tokens": "end"},
        {"stop_strings": [""]},
        {"max_tokens": 5},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(engine.ConfigError, match=next(iter(options))):
        Options().overridden(options)
