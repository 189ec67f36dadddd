"""How time goes with threads and with the batch: pytest bench/test_scaling.py -s"""

import time
from functools import partial

import numpy as np
import pytest

import engine

ROUNDS = 15


def quickest(*runs):
    """The runs take turns, so that a slow spell of the machine falls on all of them."""
    times = np.zeros((ROUNDS, len(runs)))
    for turn in np.ndindex(times.shape):
        start = time.perf_counter()
        runs[turn[1]]()
        times[turn] = time.perf_counter() - start
    return times.min(axis=0)


def loaded(case, threads):
    return engine.load(case.with_name("model.onnx"), device="cpu", threads=threads)


@pytest.mark.parametrize("name", ["vit", "resnet50"])
def test_two_threads_against_one(cases_of, name):
    case = cases_of(name)[0]
    one, two = quickest(*(partial(loaded(case, n).run, dict(np.load(case))) for n in (1, 2)))
    print(f"\n{name}: two threads are {one / two:.2f} times as fast as one")
    assert one / two >= 1.75


def test_batch_80_against_8(cases_of):
    (case,) = (case for case in cases_of("minilm") if case.stem == "8x128")
    model, small = loaded(case, 2), dict(np.load(case))
    large = {name: np.tile(array, (10, 1)) for name, array in small.items()}
    tenfold, once = quickest(
        lambda: [model.run(small) for _ in range(10)], lambda: model.run(large)
    )
    print(f"\nminilm: batch 80 takes {10 * once / tenfold:.2f} times as long as batch 8")
    assert once / tenfold <= 1.05
