"""A stream's step is one graph, whatever its length."""

import gc
from collections import Counter

import numpy as np
import pytest

import engine
from tests.engine.runtime.decoders import SPELLINGS, VOCABULARY, decoder, tokens
from tests.engine.samples import normal, proto

HOST_CALLS = ("launches", "gemms", "graph_launches", "synchronizations", "captures")
ONE_GRAPH = Counter(graph_launches=1, synchronizations=1)


class Pair:
    """A stream on the GPU, and one on the CPU that it must agree with."""

    def __init__(self, model, emulator=None, **settings):
        self.model = engine.load(model, device="cuda:0", **settings)
        self.streams = [self.model.stream(), engine.load(model, device="cpu").stream()]
        self._counts = emulator.counts if emulator else Counter()

    def step(self, feed):
        """Gives the calls that it took."""
        before = self._counts.copy()
        got, wanted = (stream.run(feed)[0] for stream in self.streams)
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=2e-3)
        return +Counter({name: self._counts[name] - before[name] for name in HOST_CALLS})

    def decode(self, steps, batch=1, count=1):
        return [self.step(tokens(batch, count, self.streams[0].length)) for _ in range(steps)]


def test_2000_steps_make_at_most_8_captures(emulator):
    text = """slim (int64[1,new] ids, int64[1,all] mask,
        float[1,1,old,8] past_k, float[1,1,old,8] past_v)
        => (y, float[1,1,all,8] present_k, float[1,1,all,8] present_v) {
        x = Gather(table, ids)  q = MatMul(x, w)  seen = Cast <to = 9> (mask)
        a, present_k, present_v = Attention <q_num_heads = 1, kv_num_heads = 1>
            (q, x, q, seen, past_k, past_v)
        y = MatMul(a, w) }"""
    model = proto(text, {"table": normal(VOCABULARY, 8), "w": normal(8, 8) / 3}, opset=23)
    steps = Pair(model.SerializeToString(), emulator).decode(2000)
    assert sum(step["captures"] for step in steps) <= 8
    # After each of 7 new sets of buffers, two steps show how the sizes grow.
    assert steps.count(ONE_GRAPH) >= 2000 - 3 * 8
    assert all(step["graph_launches"] <= 1 for step in steps)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_kind_of_cache_through_a_doubling_and_a_rewind(any_gpu, spelling):
    pair = Pair(decoder(spelling, 1))
    pair.decode(1, batch=2, count=22)
    pair.decode(16, batch=2)
    for stream in pair.streams:
        stream.rewind(3)
    pair.decode(2, batch=2)
    pair.decode(4, batch=2, count=3)
    for got, wanted in zip(*(stream.state.values() for stream in pair.streams)):
        np.testing.assert_allclose(got, wanted, atol=1e-3)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_step_is_one_graph_launch_and_one_wait(emulator, spelling):
    pair = Pair(decoder(spelling, 1), emulator)
    assert pair.decode(6)[3:] == [ONE_GRAPH] * 3
    ran = []
    emulator.duration = lambda what: ran.append(what) or 1.0
    pair.decode(1)
    # Each cache is written by one kernel.
    assert [what[:4] for what in ran if what.startswith(("scatter", "sort"))] == ["scat"] * 2
    pair.decode(1, count=5)
    assert pair.decode(1) == [ONE_GRAPH]


def test_streams_of_one_model_have_their_own_graphs_and_take_them_along(emulator):
    first = Pair(decoder("attention", 1), emulator)
    second, live = (
        Pair(decoder("attention", 1), emulator),
        first.model.memory_stats()["cuda:0"].live,
    )
    second.streams[0] = first.model.stream()
    second.decode(1, count=7)
    for _ in range(4):
        steps = first.decode(1) + second.decode(1)
    assert steps == [ONE_GRAPH] * 2
    first.model.trim()
    assert first.decode(4)[-1] == ONE_GRAPH
    first.streams.clear()
    second.streams.clear()
    gc.collect()
    assert first.model.memory_stats()["cuda:0"].live == live


def test_a_fault_in_a_replayed_step_leaves_the_stream_as_it_was(emulator):
    pair = Pair(decoder("grouped", 1), emulator)
    pair.decode(5)
    with pytest.raises(engine.RunError):
        pair.streams[0](tokens(1, 1, 5) | {"ids": [[VOCABULARY]]})
    assert pair.decode(2) == [ONE_GRAPH] * 2


@pytest.mark.parametrize(
    "body",
    [
        # cuBLASLt cannot read a size from memory. The output grows too.
        "y = MatMul(present_x, w)",
        # Scratch memory is laid out by the length, and a second pass starts on the way.
        "size = Shape <start = 1, end = 2> (present_x)  y, at = TopK <axis = 1> (present_x, size)",
        # A row's threads double on the way.
        "y = ReduceSum(present_x, axes)",
    ],
)
def test_other_work_that_follows_the_length(emulator, body):
    text = f"""grows (float[1,new,8] x, float[1,old,8] past_x) => (y, float[1,all,8] present_x) {{
        present_x = Concat <axis = 1> (past_x, x)  {body} }}"""
    weights = {"w": normal(8, 8), "axes": np.int64([1, 2])}
    pair = Pair(proto(text, weights).SerializeToString(), emulator)
    pair.step({"x": normal(1, 129 if "Reduce" in body else 257, 8)})
    pair.streams[0].rewind(length := 125 if "Reduce" in body else 248)
    pair.streams[1].rewind(length)
    steps = [pair.step({"x": normal(1, 1, 8, seed=n)}) for n in range(14)]
    assert steps.count(ONE_GRAPH) >= 8 and steps[-1] == ONE_GRAPH
