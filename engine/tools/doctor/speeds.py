"""Times large GEMMs, with each algorithm that the device has for them."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from devices import get_device
from devices.kernel.dtypes import F16
from devices.kernel.kernels import Product
from engine.config import Config
from engine.loading import load
from engine.tools.doctor.answers import dropped_candidates
from engine.tools.doctor.samples import BLOCK, dense, of_bytes, of_nibbles, seeded
from engine.vm.hooks import Event, Hooks

#: Rows, terms and columns.
ON_A_GPU, ON_THE_HOST = (4096, 4096, 2048), (512, 2048, 2048)
#: Its weights are more than caches hold.
VECTOR = (1, 8192, 32768)
_ROUNDS = 5


class Trial(NamedTuple):
    make: Callable[[int, int], bytes]
    precision: str
    #: The key of the ceiling's rate, or "memory" for one row.
    limit: str


PRODUCTS = {
    "float32": Trial(dense, "fp32", "fp32"),
    "float16": Trial(partial(dense, dtype=F16), "fp16", "bf16"),
    "bfloat16": Trial(dense, "bf16", "bf16"),
    "int8": Trial(of_bytes, "fp32", "int8"),
    "int4 weights": Trial(of_nibbles, "fp32", "memory"),
}


class Speed(NamedTuple):
    """`rate` is in operations a second; or, if `limit` is "memory", in bytes of weights."""

    product: str
    sizes: tuple[int, int, int]
    code: str
    rate: float
    limit: str


def time_product(name: str, config: Config) -> tuple[list[Speed], list[str]]:
    """The fastest first, and why tuning dropped any candidates."""
    make, precision, limit = PRODUCTS[name]
    is_host = get_device(config.device).target(precision).is_host
    m, k, n = sizes = VECTOR if limit == "memory" else ON_THE_HOST if is_host else ON_A_GPU
    model = load(make(k, n), config=config, precision=precision)
    (port,) = model.inputs
    assert port.dtype is not None
    feed, events, marks = {port.name: seeded((m, k), port.dtype)}, [], []

    def mark(event: Event) -> None:
        if event.kernel is not None and isinstance(event.kernel.body, Product):
            marks.append(time.perf_counter())
            events.append((event.kernel, event.sizes))

    with dropped_candidates() as dropped:
        for _ in range(_ROUNDS):
            model.invoke("main", feed, hooks=Hooks(mark, mark))
        notes = dropped()
    whole = min(end - start for start, end in zip(marks[::2], marks[1::2]))
    timings = model._binding.context(model.device).timings(*events[0]) or {"engine": whole}
    # Candidates of one kind, such as tiles of several shapes, share the first word of their names.
    best: dict[str, str] = {}
    for code in sorted(timings, key=timings.__getitem__):
        best.setdefault(code.split()[0], code)
    work = k * n * (1 / 2 + F16.itemsize / BLOCK) if limit == "memory" else 2 * m * k * n
    return [Speed(name, sizes, code, work / timings[code], limit) for code in best.values()], notes
