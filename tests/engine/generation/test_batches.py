"""Prompts that run together get what they would get alone."""

from collections import defaultdict

import numpy as np
import pytest

import engine
from tests.language_models import assert_greedy, write_checkpoint

PROMPTS = [
    np.random.default_rng(n).integers(0, 256, n).tolist() for n in (20, 3, 1, 33, 9, 2, 14, 5, 6)
]


def gathered(generation):
    items = defaultdict(list)
    for number, item in generation:
        items[number].append(item)
    return [items[number] for number in range(len(generation.outcomes))]


@pytest.mark.parametrize("kind", ["checkpoint", "concat", "merged", "no positions", "no flat step"])
def test_a_finished_prompt_makes_room_for_the_next(tiny, steps, kind):
    generator, forward = tiny(kind)
    options = {"max_new_tokens": 24, "stop_tokens": range(0, 256, 9)}
    alone = [list(generator.tokens(ids, **options)) for ids in PROMPTS]
    assert len(set(map(len, alone))) > 2
    steps.clear()
    generation = generator.batch(PROMPTS, batch_size=3, **options)
    assert gathered(generation) == alone
    assert all(outcome.stop_reason for outcome in generation.outcomes)
    assert_greedy(forward, PROMPTS[3], alone[3])
    sizes = list(map(len, steps))
    assert max(sizes) == 3
    # Only the last two prompts can be left with no third beside them.
    assert sizes.count(2) < 24


def test_the_weights_are_read_once_a_step(tiny, steps):
    generator, _ = tiny()
    list(generator.batch(PROMPTS[:8], max_new_tokens=10, stop_tokens=()))
    assert steps == [tuple(map(len, PROMPTS[:8])), *[(1,) * 8] * 9]


def test_one_prompt_reaching_the_context_does_not_stop_another(tiny):
    generator, forward = tiny("concat")
    prompts = [[n % 256 for n in range(638)], *PROMPTS[:2]]
    generation = generator.batch(prompts, batch_size=2, max_new_tokens=8, stop_tokens=())
    for ids, tokens, length in zip(prompts, gathered(generation), (3, 8, 8)):
        assert_greedy(forward, ids, tokens)
        assert len(tokens) == length
    assert generation.outcome.stop_reason == "context_length"


def test_each_prompt_has_its_own_draws(tiny):
    generator, _ = tiny()
    options = {"max_new_tokens": 6, "temperature": 1, "seed": 5, "repetition_penalty": 1.3}
    alone = [list(generator.tokens(ids, **options)) for ids in PROMPTS[:3]]
    assert gathered(generator.batch(PROMPTS[:3], **options)) == alone


def test_prompts_may_be_of_any_kind(reciter):
    generator = reciter("abcd")
    prompts = ["xb", [ord("a")], [{"role": "user", "content": "Hi"}]]
    assert gathered(generator.batch(prompts)) == [[*"cd"], [*b"bcd"], [*"abcd"]]
    assert list(generator.batch([])) == []
    with pytest.raises(engine.InputError, match="prompt 1: the prompt is empty"):
        generator.batch(["a", ""])
    with pytest.raises(engine.InputError, match="a list of prompts"):
        generator.batch("abc")
    with pytest.raises(engine.ConfigError, match="batch_size"):
        generator.batch(["a"], batch_size=0)


def test_on_the_gpu(tmp_path, gpu):
    forward = write_checkpoint(tmp_path, num_hidden_layers=1)
    generator, prompts = engine.Generator(tmp_path, device=gpu), PROMPTS[4:7]
    generation = generator.batch(prompts, batch_size=2, max_new_tokens=3, stop_tokens=())
    for ids, tokens in zip(prompts, gathered(generation), strict=True):
        assert_greedy(forward, ids, tokens)
