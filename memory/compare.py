"""Measures allocators side by side, on a trace or a workload."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier

from memory.allocator import Allocator, Stats
from memory.registry import create_allocator
from memory.source import Source
from memory.trace import Trace
from memory.workloads import Workload


@dataclass(frozen=True)
class Measurement:
    """How one allocator did. Sizes are in bytes."""

    allocator: str
    allocations: int
    seconds_per_allocation: float  # With its free, from an empty pool; the memory is not touched.
    raw_calls: int  # Allocations and frees that reached the source.
    hit_rate: float
    peak_live: int
    peak_reserved: int
    reserved_over_live: float  # Of the peaks.
    timeline: tuple[tuple[int, int], ...]  # (live, reserved) after each request.


def compare(
    work: Trace | Workload, allocators: Iterable[str], source: Source, *, repeats: int = 3
) -> list[Measurement]:
    """Measure each named allocator over `source`, keeping the fastest of `repeats` timings."""
    traces = (work,) if isinstance(work, Trace) else work
    return [_measure(traces, name, source, repeats) for name in allocators]


def _measure(traces: Workload, name: str, source: Source, repeats: int) -> Measurement:
    # Watching costs more than allocating, so counts and times come from separate replays.
    stats, timeline = _watch(traces, create_allocator(name, source))
    seconds = min(_time(traces, create_allocator(name, source)) for _ in range(repeats))
    allocations = sum(event >= 0 for trace in traces for event in trace.events)
    return Measurement(
        allocator=name,
        allocations=allocations,
        seconds_per_allocation=seconds / max(allocations, 1),
        raw_calls=stats.raw_allocations + stats.raw_frees,
        hit_rate=stats.hits / max(allocations, 1),
        peak_live=stats.peak_live,
        peak_reserved=stats.peak_reserved,
        reserved_over_live=stats.peak_reserved / max(stats.peak_live, 1),
        timeline=tuple(timeline),
    )


def _watch(traces: Workload, allocator: Allocator) -> tuple[Stats, list[tuple[int, int]]]:
    timeline = []

    def observe() -> None:
        stats = allocator.stats()
        timeline.append((stats.live, stats.reserved))

    try:
        # Taking turns stands in for the scheduler, so that the counts are the same every time.
        _interleave(traces).replay(allocator, observe)
        return allocator.stats(), timeline
    finally:
        allocator.trim()


def _interleave(traces: Workload) -> Trace:
    events = []
    numbers: list[list[int]] = [[] for _ in traces]  # Each thread's allocations, renumbered.
    count = 0
    for position in range(max(len(trace.events) for trace in traces)):
        for trace, own in zip(traces, numbers):
            for event in trace.events[position : position + 1]:
                if event >= 0:
                    count += 1
                    own.append(count)
                events.append(event if event >= 0 else -own[-event - 1])
    return Trace(tuple(events))


def _time(traces: Workload, allocator: Allocator) -> float:
    ready = Barrier(len(traces))

    def replay(trace: Trace) -> tuple[float, float]:
        ready.wait()
        start = time.perf_counter()
        trace.replay(allocator)
        return start, time.perf_counter()

    try:
        with ThreadPoolExecutor(len(traces)) as threads:
            spans = list(threads.map(replay, traces))
    finally:
        allocator.trim()
    return max(end for _, end in spans) - min(start for start, _ in spans)
