"""A step that chooses its token on the GPU gives what the host's sampler would."""

import numpy as np
import pytest

import engine
from engine.generation.options import Options
from engine.generation.sampling import Sampler, sampling_inputs
from engine.graph.carrying import Carrying
from tests import cuda_emulator
from tests.engine.samples import normal, proto
from tests.language_models import write_checkpoint

OPTIONS = [
    {},
    {"repetition_penalty": 1.5},
    {"temperature": 0.7},
    {"top_k": 2},
    {"top_k": 40, "top_p": 0.8, "temperature": 3},
    {"top_k": 10**12, "min_p": 0.05},
    {"top_p": 0.9, "repetition_penalty": 0.8},
    {"top_p": 0},
]
#: These are applied on the host.
RARER = [{"typical_p": 0.5}, {"no_repeat_ngram_size": 1, "repetition_penalty": 2, "top_k": 0}]


@pytest.fixture
def choose(gpu):
    """Takes samplers and logits of any vocabulary."""
    text = """given (float[b,1,v] x, float[b,old] past_x, float[b,1] more)
        => (float[b,1,v] logits, float[b,all] present_x) {
        logits = Identity(x)  present_x = Concat <axis = 1> (past_x, more) }"""
    model = engine.load(proto(text).SerializeToString(), device=gpu)

    carrying = Carrying((("present_x", "past_x"),), (("logits", 1),), "logits")

    def choose(samplers, logits):
        feed = {"x": logits[:, None], "more": logits[:, :1]} | sampling_inputs(
            samplers, len(logits)
        )
        (rows,) = model._stream(carrying).run(feed)
        return list(map(Sampler.take, samplers, rows))

    return choose


def samplers_for(options, count, prompt=(0,)):
    return [Sampler(Options().overridden(options | {"seed": n}), prompt) for n in range(count)]


@pytest.mark.parametrize(
    ("vocabulary", "samples", "steps"), [(1, 1, 1), (301, 6, 3), (33001, 1, 1)]
)
def test_the_same_draws_give_the_same_tokens(choose, vocabulary, samples, steps):
    logits = 2 * normal(samples, vocabulary)
    prompt = [0, *logits.argmax(1)[::2].tolist()]
    for options in OPTIONS + RARER * (vocabulary > 1):
        here, there = (samplers_for(options, samples, prompt) for _ in range(2))
        for _ in range(steps):
            wanted = [sampler.choose(row) for sampler, row in zip(here, logits)]
            assert choose(there, logits) == wanted, options


def test_ties_and_impossible_tokens(choose):
    logits = np.tile(np.float32([-np.inf, 1, 2, 1, 2, 1, -np.inf]), (64, 1))

    def drawn(**options):
        return set(choose(samplers_for(options, len(logits)), logits))

    assert drawn() == drawn(top_p=0.2) == {2}
    assert drawn(top_k=2) == drawn(min_p=1) == drawn(top_p=0.6) == {2, 4}
    assert drawn(top_p=0.7) == {1, 2, 4}
    assert drawn(top_k=3) == drawn(temperature=9) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize("options", OPTIONS[::4], ids=str)
@pytest.mark.parametrize("logits", [[1, np.nan, 2], [1, np.inf, 2], [-np.inf] * 3], ids=str)
def test_a_logit_that_is_not_finite_is_an_error(choose, options, logits):
    with pytest.raises(engine.RunError, match=f"logit of {logits[1]}"):
        choose(samplers_for(options, 1), np.float32([logits]))


def test_a_token_takes_one_graph_launch_and_one_wait_and_no_logits_come_back(tmp_path):
    write_checkpoint(tmp_path, num_hidden_layers=1)
    on_cpu = engine.Generator(tmp_path, device="cpu")
    with cuda_emulator.install() as emulator:
        generator = engine.Generator(tmp_path, device="cuda:0")
        for options in OPTIONS[::2]:
            options = options | {"seed": 1, "max_new_tokens": 8, "stop_tokens": ()}
            generation = generator.tokens([257, 2, 3], **options)
            tokens = [next(generation) for _ in range(5)]
            before, emulator.fetched = emulator.counts.copy(), 0
            assert tokens + list(generation) == list(on_cpu.tokens([257, 2, 3], **options))
            calls = emulator.counts - before
            names = "launches", "gemms", "captures", "graph_launches", "synchronizations"
            assert [calls[name] for name in names] == [0, 0, 0, 3, 3]
            assert emulator.fetched == 3 * (16 + 4)  # The token, its logit and the fault flag.
