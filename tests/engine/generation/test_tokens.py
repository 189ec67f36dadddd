"""The loop: its tokens, its steps, its cache, and when it stops."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import engine
from devices import counters
from tests.engine.samples import run_python
from tests.language_models import END, assert_greedy

KINDS = ["checkpoint", "concat", "merged", "no positions", "no flat step", "merged, no flat step"]


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_with_and_without_a_shared_prefix(tiny, kind):
    generator, forward = tiny(kind)
    assert (generator.cache_stats() is None) == ("no flat step" in kind)
    for ids, reused in (prompt(300), 0), (prompt(9) + prompt(5, 1), 9), (prompt(1, 2), 0):
        generation = generator.tokens(ids, max_new_tokens=8, stop_tokens=())
        tokens = list(generation)
        assert_greedy(forward, ids, tokens)
        assert len(tokens) == 8 and generation.outcome.stop_reason == "max_new_tokens"
        assert generation.outcome.reused_tokens == reused


def test_it_is_lazy_and_reads_a_long_prompt_in_pieces(tiny, steps):
    generator, _ = tiny()
    steps.clear()
    generation = generator.tokens(np.array(prompt(600)), max_new_tokens=2, stop_tokens=())
    assert steps == []
    next(generation)
    assert steps == [(256,), (256,), (88,)]
    assert len(list(generation)) == 1 and steps[3:] == [(1,)]
    assert list(generator.tokens([1], max_new_tokens=0)) == [] and len(steps) == 4


@pytest.mark.parametrize("length", [32, 512])
def test_the_cache_grows_before_a_reply_and_not_within_it(tiny, length):
    generation = tiny()[0].tokens(prompt(length), max_new_tokens=4, stop_tokens=())
    next(generation)
    before = counters["state_bytes_copied"]
    assert len(list(generation)) == 3 and counters["state_bytes_copied"] == before


@pytest.mark.parametrize("kind", KINDS[:2])
def test_nothing_compiles_after_the_load(tiny, kind, monkeypatch):
    generator, _ = tiny(kind)
    monkeypatch.setattr(type(generator.model.executable.source), "trace", None)
    before = counters["compiles"]
    for length in 1, 2, 40, 300:
        list(generator.tokens(prompt(length, length), max_new_tokens=3))
    list(generator.batch([prompt(n) for n in (1, 7, 30)], max_new_tokens=4))
    assert counters["compiles"] == before


def test_tokens_need_no_library_for_text(tiny):
    code = """import engine, sys
list(engine.Generator(sys.argv[1], device="cpu").tokens([1, 2], max_new_tokens=2))
print({"tokenizers", "jinja2", "huggingface_hub", "onnx", "numba"} & set(sys.modules))"""
    assert run_python(code, Path(tiny()[0].source).parent).strip() == "set()"


def test_stop_tokens(reciter):
    generator = reciter("abc")
    generation = generator.tokens([0])
    assert list(generation) == [*b"abc"] and generation.outcome.stop_reason == "stop_token"
    assert list(generator.tokens([0], stop_tokens=[ord("b")])) == [*b"a"]
    assert list(generator.tokens([0], stop_tokens=(), max_new_tokens=5)) == [*b"abc", END, *b"a"]
    assert list(generator.tokens([0], stop_strings="ab")) == [*b"ab"]


def test_the_context_is_an_error_for_a_prompt_and_a_reason_to_stop(tiny):
    generator, forward = tiny()
    with pytest.raises(engine.InputError, match="641 tokens, and the model's context holds 640"):
        generator.tokens(prompt(641))
    generation = generator.tokens(prompt(637), stop_tokens=())
    assert_greedy(forward, prompt(637), tokens := list(generation))
    assert len(tokens) == 4 and generation.outcome.stop_reason == "context_length"


@pytest.mark.parametrize(
    "ids, words",
    [
        ([], "empty"),
        ([258], "258 is not in"),
        ([-1], "-1 is not"),
        ("hi", "token ids"),
        ([[1]], "flat"),
    ],
)
def test_bad_tokens_are_refused_at_once(reciter, ids, words):
    with pytest.raises(engine.InputError, match=words):
        reciter("abc").tokens(ids)


def test_generations_may_overlap(tiny):
    generator, forward = tiny()
    prompts = [prompt(5 + n, n) for n in range(4)]

    def start(ids):
        return generator.tokens(ids, max_new_tokens=12, stop_tokens=())

    interleaved = [list(each) for each in zip(*zip(*map(start, prompts)))]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda ids: list(start(ids)), prompts))
    for ids, tokens in zip(2 * prompts, interleaved + threaded, strict=True):
        assert_greedy(forward, ids, tokens)


@pytest.mark.parametrize("kind", ["checkpoint", "no flat step"])
def test_an_interrupt_just_after_a_step_leaves_a_usable_cache(tiny, monkeypatch, kind):
    generator, forward = tiny(kind)
    generation, run = generator.tokens(prompt(6), stop_tokens=()), type(generator._cache).run
    ids = [*prompt(6), next(generation), 7, 8]

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(generator._cache), "run", interrupted)
        next(generation)
    generation = generator.tokens(ids, max_new_tokens=6, stop_tokens=())
    assert_greedy(forward, ids, list(generation))
    assert generation.outcome.reused_tokens == 6
