"""Drafts from a sequence's own text save steps, and change nothing else."""

from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest

import engine
from engine.generation.drafts import PromptLookup
from tests.engine.generation.test_tokens import prompt
from tests.language_models import END, assert_greedy, write_checkpoint, write_reciter

OFF = {"prompt_lookup_num_tokens": 0}


@pytest.fixture
def eager(monkeypatch):
    """Drafts wherever there is a match, so that many are wrong."""
    monkeypatch.setattr("engine.generation.drafts._PRIORS", [0.99] * 5)
    monkeypatch.setattr("engine.generation.drafts._RATE", 0)


def test_the_longest_match_wins_and_a_cycle_goes_round():
    def guesses(text, count):
        lookup = PromptLookup(tokens := [*text[:-1]])
        tokens.append(text[-1])
        lookup.update()
        return bytes(token for token, _ in islice(lookup.guesses(), count))

    assert guesses(b"xabcd1 bcd2 cd3 abcd", 3) == b"1 b"
    assert guesses(b"ab1 ab2 xab", 1) == b"2"
    assert guesses(b"abcabc", 7) == b"abcabca"
    assert guesses(b"abcdefa", 1) == b""


def test_a_text_that_repeats_its_prompt_takes_few_steps_and_stops_where_it_should(reciter, steps):
    text = "".join(map(chr, range(33, 127)))
    generator = reciter(text)
    generation = generator.complete(text + " ")
    assert "".join(generation) == text and len(steps) < 20
    assert generation.outcome.drafted_tokens == len(text) + 1 - len(steps)
    assert "".join(generator.complete(text + " ", stop_strings="XY")) == text.partition("X")[0]
    assert "".join(generator.complete(text + " ", max_new_tokens=40)) == text[:40]


def test_a_text_that_does_not_repeat_has_no_drafts(tiny, steps):
    list(tiny()[0].tokens(prompt(50), max_new_tokens=200, temperature=2, seed=0, stop_tokens=()))
    assert set(steps[1:]) == {(1,)}


@pytest.mark.usefixtures("eager")
def test_greedy_text_is_the_same_up_to_the_end_of_the_context(tiny, steps):
    generator, forward = tiny()
    ids = prompt(400) + list(
        generator.tokens(prompt(400), max_new_tokens=60, stop_tokens=(), **OFF)
    )
    steps.clear()
    tokens = list(generation := generator.tokens(ids, stop_tokens=()))
    assert_greedy(forward, ids, tokens)
    assert len(tokens) == 181 and 0 < generation.outcome.drafted_tokens < sum(
        n - 1 for (n,) in steps[1:]
    )


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    "more", [{}, {"repetition_penalty": 1.2}, {"forced_eos_token_id": 5}], ids=str
)
def test_a_seed_gives_the_same_text_with_and_without(tmp_path, device, more):
    write_checkpoint(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    options = {
        "max_new_tokens": 14,
        "top_k": 2,
        "temperature": 9,
        "seed": 3,
        "stop_tokens": (),
    } | more
    plain = engine.Generator(tmp_path, device="cpu")
    ids = [1, *plain.tokens([1], **options | {"seed": 4})]
    generation = engine.Generator(tmp_path, device=device).tokens(ids, **options)
    assert list(generation) == list(plain.tokens(ids, **options, **OFF))


@pytest.mark.usefixtures("eager")
def test_sampling_keeps_its_distribution(tmp_path):
    generator = engine.Generator(write_reciter(tmp_path, [1, 2, 3]), device="cpu")
    options = {"max_new_tokens": 600, "top_k": 2, "temperature": 1, "stop_tokens": ()}
    options["suppress_tokens"] = [0, *range(4, END)]
    pairs, drafted = Counter(), 0
    for seed in range(4):
        tokens = list(generation := generator.tokens([1], seed=seed, **options))
        pairs.update(pairwise(tokens))
        drafted += generation.outcome.drafted_tokens
    assert drafted > 300
    for last, following in (1, 2), (2, 3), (3, END):  # Its logit is 2, and that of token 1 is 1.
        count, share = pairs[last, following] + pairs[last, 1], 1 / (1 + np.exp(-1))
        assert (
            abs(pairs[last, following] / count - share) < 4 * (share * (1 - share) / count) ** 0.5
        )
