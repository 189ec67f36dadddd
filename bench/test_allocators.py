"""Allocator and planner benchmarks: pytest bench/test_allocators.py"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from devices import HostSource
from memory import WORKLOADS, Lifetime, allocator_names, create_allocator, plan


@pytest.fixture(params=allocator_names())
def allocator(request):
    return create_allocator(request.param, HostSource())


@pytest.mark.parametrize("nbytes", [4 << 10, 4 << 20])
def test_allocate_and_free(benchmark, allocator, nbytes):
    benchmark.group = f"allocate and free {nbytes} bytes"
    benchmark(lambda: allocator.free(allocator.allocate(nbytes)))
    assert allocator.stats().live == 0


@pytest.mark.parametrize("workload", WORKLOADS)
def test_workload(benchmark, allocator, workload):
    benchmark.group = workload
    traces = WORKLOADS[workload]()
    with ThreadPoolExecutor(len(traces)) as threads:
        benchmark(lambda: list(threads.map(lambda trace: trace.replay(allocator), traces)))
    stats = allocator.stats()
    benchmark.extra_info["reserved_over_live"] = stats.peak_reserved / stats.peak_live
    assert stats.live == 0


def chain(count):
    return [Lifetime(1024 << step % 5, step, step + 1 + step % 3) for step in range(count)]


@pytest.mark.parametrize("count", [500, 50_000])
def test_planning(benchmark, count):
    planned = benchmark.pedantic(plan, (chain(count),), rounds=3)
    assert len(planned.slots) == count


def test_offsets_for_a_new_shape(benchmark):
    lifetimes = chain(500)
    _, total = benchmark(plan(lifetimes).offsets, [3 * buffer.size for buffer in lifetimes])
    assert total > 0
