"""Memory on real models: pytest bench/test_model_memory.py -s"""

import mmap
import statistics
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import engine
from bench.models.zoo import MODELS, tokens
from devices import Context
from devices.kernel.evaluate import Formula
from devices.segment import Launch
from engine.tools.trial import in_new_process
from memory import Lifetime, peak_live_bytes

MIB = 1 << 20
MOST_BATCH, MOST_LENGTH = 4, 128


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / MIB


def random_shapes(path):
    """The MiB that 200 new shapes add, and the median of a new shape's time over a repeat's."""
    model, random = engine.load(path, device="cpu"), np.random.default_rng(0)
    for _ in range(3):
        model.run(tokens(random, MOST_BATCH, MOST_LENGTH))
    before, ratios = resident(), []
    for number in random.permutation(MOST_BATCH * MOST_LENGTH - 1)[:200]:
        batch, length = divmod(int(number), MOST_LENGTH)
        run = partial(model.run, tokens(random, batch + 1, length + 1))
        new, repeated = timeit.repeat(run, number=1, repeat=2)
        ratios.append(new / repeated)
    return resident() - before, statistics.median(ratios)


def spike(path):
    """The MiB that one large call adds, and those still there after `trim`."""
    model, random = engine.load(path, device="cpu"), np.random.default_rng(0)
    model.run(tokens(random, 1, 128))
    before = resident()
    model.run(tokens(random, 32, 512))
    after = resident()
    model.trim()
    return after - before, resident() - before


def test_new_shapes_cost_little_memory_and_time(benchmark, cases_of):
    path = cases_of("minilm")[0].with_name("model.onnx")
    growth, ratio = benchmark.pedantic(in_new_process, (random_shapes, path))
    benchmark.extra_info |= {"growth, MiB": growth, "new over repeated": ratio}
    print(f"\n200 new shapes: {growth:+.1f} MiB; a new one takes {ratio:.3f} times a repeat")
    assert growth < 30 and ratio <= 1.15


def test_trim_gives_a_spike_back(benchmark, cases_of):
    path = cases_of("minilm")[0].with_name("model.onnx")
    grown, left = benchmark.pedantic(in_new_process, (spike, path))
    benchmark.extra_info |= {"spike, MiB": grown, "after trim, MiB": left}
    print(f"\nA spike: {grown:+.0f} MiB; after trim: {left:+.1f} MiB")
    assert grown > 100 and left < 0.05 * grown


def block_and_peak(segment, sizes):
    """A call's planned block, and the largest sum of live bytes, read from the segment's steps."""
    nbytes, slots = Formula(segment.temps, segment.symbols).at(sizes), segment.plan.slots
    spans, largest = {}, {}
    for position, step in enumerate(segment.steps):
        refs = (*step.buffers, step.scratch) if isinstance(step, Launch) else (step.unless,)
        for ref in (ref for ref in refs if ref is not None and ref.space == "temp"):
            slot = slots[ref.index]  # A buffer shares one with any that it overwrites in place.
            spans.setdefault(slot, [position, position])[1] = position
            largest[slot] = max(largest.get(slot, 0), nbytes[ref.index])
        if not isinstance(step, Launch) and step.target <= position:
            for span in spans.values():
                span[1] = position if span[0] < step.target <= span[1] else span[1]
    lifetimes = [Lifetime(largest[slot], *span) for slot, span in spans.items()]
    return segment.plan.offsets(nbytes)[1], peak_live_bytes(lifetimes)


@pytest.mark.parametrize("name", MODELS)
def test_the_planned_block_is_near_the_least_possible(cases_of, monkeypatch, name):
    calls = set()

    def watching(load):
        def watched(context, segment, constants):
            program = load(context, segment, constants)
            return lambda sizes, *rest: calls.add((segment, sizes)) or program(sizes, *rest)

        return watched

    cases = cases_of(name)
    executable = engine.load(cases[0].with_name("model.onnx"), device="cpu").executable
    for kind in Context.__subclasses__():
        monkeypatch.setattr(kind, "load", watching(kind.load))
    model, ratios = engine.load(executable), []
    for case in cases:
        calls.clear()
        model.run(dict(np.load(case)))
        block, peak = map(max, zip(*(block_and_peak(*call) for call in calls)))
        ratios.append(block / peak)
        print(f"\n{name}/{case.stem}: {block / MIB:.2f} MiB, {ratios[-1]:.3f} times the least")
    assert max(ratios) <= 1.1
