"""Checks one case's answers against ONNX Runtime's, and times each runtime on it."""

import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.models.runtimes import RUNTIMES, installed
from engine.cli.trial import in_new_process, peak_resident, time_calls
from engine.errors import EngineError

#: Of an output's norm. In an int8 model a flipped rounding compounds, so its check is loose.
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.2


@dataclass(frozen=True)
class Lap:
    median: float
    first_answer: float
    peak_resident: int
    outputs: list[np.ndarray]


@dataclass(frozen=True)
class Result:
    """`seconds` has each runtime's best median. `last` has its lap of the last round."""

    seconds: dict[str, float]
    last: dict[str, Lap]
    error: float
    is_right: bool

    @property
    def ratio(self) -> float:
        """The fastest peer's time over the engine's."""
        peers = [seconds for name, seconds in self.seconds.items() if name != "engine"]
        return min(peers) / self.seconds["engine"]


def race(case: Path, threads: int, rounds: int, seconds: float) -> Result:
    """Each runtime gets a process of its own, in turns, because the peers' idle threads spin."""
    laps: dict[str, list[Lap]] = {name: [] for name in installed()}
    for _ in range(rounds):
        for name in list(laps):
            try:
                laps[name].append(in_new_process(_lap, name, case, threads, seconds))
            except (RuntimeError, EngineError):
                if name != "openvino":  # It does not take every model.
                    raise
                del laps[name]
    last = {name: each[-1] for name, each in laps.items()}
    error = relative_error(last["engine"].outputs, last["onnxruntime"].outputs)
    best = {name: min(lap.median for lap in each) for name, each in laps.items()}
    tolerance = _INT8_TOLERANCE if "int8" in case.parent.name else _TOLERANCE
    return Result(best, last, error, error <= tolerance)


def relative_error(got: list[np.ndarray], wanted: list[np.ndarray]) -> float:
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in wanted]:
        return math.inf
    pairs = [(a.astype(np.float64), b.astype(np.float64)) for a, b in zip(got, wanted)]
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))


def _lap(runtime: str, case: Path, threads: int, seconds: float) -> Lap:
    feed = dict(np.load(case))
    start = time.perf_counter()
    run = RUNTIMES[runtime](str(case.with_name("model.onnx")), threads)
    run(feed)
    first_answer = time.perf_counter() - start
    median = statistics.median(time_calls(lambda: run(feed), seconds))
    # The same buffers with new contents, so that a remembered answer would be wrong.
    for value in feed.values():
        if value.size > 3:
            value[...] = np.flip(value)
    outputs = run(feed)
    return Lap(median, first_answer, peak_resident(), [np.array(output) for output in outputs])
