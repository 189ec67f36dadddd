"""`engine bench allocators`."""

import os
import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import engine
from devices import Device, get_device
from devices.kernel.dtypes import Array
from engine.cli.bench import plot
from engine.cli.files import check_destination
from engine.cli.loading import feeding, load, opened
from engine.cli.options import Inputs, Settings, listed
from engine.cli.terminal import note, progress, show, show_json, show_table, size_text, time_text
from engine.config import resolve
from engine.errors import ConfigError, ModelError, UnsupportedError
from engine.graph.carrying import pair
from engine.runtime.compilation.executable import Executable
from engine.runtime.model import Model
from engine.tools.callers import PLAIN_DECODING
from engine.tools.dummy_inputs import dummy_inputs, required_sizes
from memory import (
    WORKLOADS,
    Allocator,
    PooledAllocator,
    RecordingAllocator,
    Source,
    Trace,
    create_allocator,
    register_allocator,
)
from memory.compare import Measurement, compare
from memory.workloads import Workload

T = TypeVar("T")

#: The row for the pool when intermediates share a planned block. The others get each by itself.
_PLANNED = "planned"
_GPU_BASELINES = "memory.cupy_pool:CupyPool", "devices.cuda.memory.ordered_pool:StreamOrderedPool"
_RECORDER = "engine.cli:recorder"
_LEGEND = """
Raw calls reach the device, and are slow; a hit needs none; ratio is peak reserved over peak live.
Keep the default, pooled (as a model runs it: planned); pick naive only to hold no idle byte."""


def compare_allocators(
    subject: str | None,
    given: Inputs,
    settings: Settings,
    plot_file: Path | None,
    trace_file: Path | None,
    runs: int,
    tokens: int | None,
    as_json: bool,
) -> None:
    keywords = replace(settings, allocator=None).keywords()
    config = resolve(settings.config, device=keywords["device"])
    device = get_device(config.device)
    chosen = [resolve(config, allocator=name).allocator for name in listed(settings.allocator)]
    names = _allocators(device, [config.for_device(device.name).allocator, *chosen])
    is_workload = subject is None or (subject in WORKLOADS and not os.path.exists(subject))
    model = None if subject is None or is_workload or _is_trace(subject) else subject
    if model is None and (trace_file or given.inputs or given.shape or tokens):
        raise ConfigError("--record, --inputs, --shape and --tokens need a model")
    if tokens and (given.inputs or given.shape):
        raise ConfigError("--tokens makes its own inputs, so it takes no --inputs or --shape")
    if plot_file is not None:
        plot.check_possible(plot_file)
    if trace_file is not None:
        check_destination(trace_file)

    results: dict[str, list[Measurement]] = {}
    latencies: dict[str, float] = {}
    if model is not None and tokens:
        executable = opened(model, keywords)
        for name, has_stream in (("plain calls", False), ("stream", True)):
            steps = partial(_generate, tokens=tokens, has_stream=has_stream)
            work = cache(partial(_record, partial(load, executable), steps, device))
            results[name] = _measure(work, names, device)
        if trace_file is not None:
            work(False)[0].save(trace_file.expanduser())
        opener = partial(engine.Generator, model, **keywords)
        try:
            pages = partial(_record, opener, partial(_generate_in_pages, tokens=tokens), device)
            results["pages"] = _measure(pages, names, device)
        except (ModelError, UnsupportedError) as error:
            note(f"There are no rows for pages: {error}")
    elif model is not None:
        executable = opened(model, keywords)
        with feeding(executable, given) as feed:
            work = cache(
                partial(_record, partial(load, executable), partial(_repeat, feed, runs), device)
            )
            results[model] = _measure(work, names, device)
            if trace_file is not None:
                work(False)[0].save(trace_file.expanduser())
            for name in (each.allocator for each in results[model]):
                latencies[name] = _latency(executable, feed, runs, name)
    elif subject is None or is_workload:
        for name in [subject] if subject else WORKLOADS:
            results[name] = _measure(WORKLOADS[name], names, device)
    else:
        results[subject] = compare(Trace.load(os.path.expanduser(subject)), names, device.memory)
    if plot_file is not None:
        plot.draw(plot_file, results)
    _report(results, latencies, device, as_json)


def _allocators(device: Device, asked: Sequence[str]) -> list[str]:
    names = [n for n in dict.fromkeys(["naive", "exact", "pooled", *asked]) if n != _PLANNED]
    for baseline in () if device.target("fp32").is_host else _GPU_BASELINES:
        try:
            create_allocator(baseline, device.memory)
            names += [baseline] * (baseline not in names)
        except ValueError as error:
            note(f"warning: {error}")
    for name in names:
        try:
            create_allocator(name, device.memory)
        except ValueError as error:
            raise ConfigError(str(error)) from error
    return names


def _is_trace(subject: str) -> bool:
    """A trace is JSON, and no model starts as JSON does."""
    path = Path(subject).expanduser()
    if not path.is_file():
        return path.suffix == ".json"
    with path.open("rb") as file:
        return file.read(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")


def _measure(
    work: Callable[[bool], Workload], names: Sequence[str], device: Device
) -> list[Measurement]:
    unplanned, planned = work(False), work(True)
    with progress("Replaying"):
        (pooled,) = compare(planned, ["pooled"], device.memory)
        return [*compare(unplanned, names, device.memory), replace(pooled, allocator=_PLANNED)]


def _repeat(feed: dict[str, Any], runs: int, model: Model, start: Callable[[], None]) -> None:
    model.run(feed)
    start()
    for _ in range(runs):
        model.run(feed)


def _generate(model: Model, start: Callable[[], None], tokens: int, has_stream: bool) -> None:
    """One token a step from an empty cache, which without a stream the caller feeds back."""
    pairs = pair(model.signature(), None)
    stream = model.stream() if has_stream else None
    first = dummy_inputs(model.inputs, (), {}, required_sizes(model.executable, model.signature()))
    cache = {name: first.pop(name) for name in pairs.values()}
    start()
    for length in range(1, tokens + 1):
        feed = {name: _at_step(name, x, length) for name, x in first.items()}
        if stream is not None:
            stream.run(feed)
            continue
        results = model.run(feed | cache, to_host=False)
        cache = {pairs[p.name]: x for p, x in zip(model.outputs, results) if p.name in pairs}


def _generate_in_pages(generator: engine.Generator, start: Callable[[], None], tokens: int) -> None:
    if generator.cache_stats() is None:
        raise UnsupportedError("the model has no flat step")
    start()
    list(generator.tokens([0], max_new_tokens=tokens, **PLAIN_DECODING))


def _at_step(name: str, first: Array, length: int) -> Array:
    if "use_cache" in name:
        return np.full_like(first, length > 1)
    if first.ndim < 2:
        return first
    if "mask" in name:
        return np.ones((len(first), length), first.dtype)
    return np.full_like(first[:, :1], length - 1) if "position" in name else first[:, :1]


def _record(
    open_model: Callable[..., T],
    use: Callable[[T, Callable[[], None]], None],
    device: Device,
    planned: bool,
) -> Workload:
    """What `use` asks of one device's allocator, from when it calls its second argument."""
    recorder = RecordingAllocator(PooledAllocator(device.memory))

    def factory(source: Source, **limits: int | None) -> Allocator:
        return recorder if source is device.memory else PooledAllocator(source, **limits)

    register_allocator(_RECORDER, factory)
    model = open_model(allocator=_RECORDER, plan_memory=planned)
    use(model, recorder.clear)
    del model
    recorder.trim()
    return (recorder.trace(),)


def _latency(executable: Executable, feed: dict[str, Any], runs: int, allocator: str) -> float:
    planned = allocator == _PLANNED
    own = {executable.config.device: {"allocator": "pooled" if planned else allocator}}
    model = load(executable, devices=own, plan_memory=planned)
    return statistics.median(timeit.repeat(partial(model.run, feed), number=1, repeat=runs + 2)[2:])


def _report(
    results: dict[str, list[Measurement]],
    latencies: dict[str, float],
    device: Device,
    as_json: bool,
) -> None:
    measured = [(work, each) for work, listed in results.items() for each in listed]
    if as_json:
        return show_json(
            [
                {"workload": work, "device": device.name}
                | {key: value for key, value in vars(each).items() if key != "timeline"}
                | {"latency_seconds": latencies.get(each.allocator)}
                for work, each in measured
            ]
        )
    headings = ["workload", "allocator", ">requests", ">time each", ">raw calls", ">hit rate"]
    headings += [">peak live", ">peak reserved", ">ratio", *[">latency"] * bool(latencies)]
    rows = [
        [
            work,
            each.allocator,
            f"{each.allocations:,}",
            time_text(each.seconds_per_allocation) if each.allocations else "",
            f"{each.raw_calls:,}",
            f"{each.hit_rate:.1%}" if each.allocations else "",
            size_text(each.peak_live),
            size_text(each.peak_reserved),
            f"{each.reserved_over_live:.2f}" if each.peak_live else "",
            *([time_text(latencies[each.allocator])] if latencies else []),
        ]
        for work, each in measured
    ]
    show_table(headings, rows)
    show(_LEGEND)
