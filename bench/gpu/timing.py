"""How calls are timed, and which ones."""

import statistics
import time
from collections.abc import Callable

PRECISIONS = ("fp32", "fp16")
_WARM_UPS, _MOST_CALLS, _SECONDS = 4, 200, 0.5


def batches(emulated: bool) -> tuple[int, int]:
    return (1, 2) if emulated else (1, 32)


def milliseconds(call: Callable[[], object], calls: int | None = None) -> float:
    """The median time of `call`, which must itself wait for the GPU, over `calls` or a while."""
    least, most = calls or 3, calls or _MOST_CALLS
    for _ in range(_WARM_UPS):
        call()
    times: list[float] = []
    while len(times) < least or (len(times) < most and sum(times) < _SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
