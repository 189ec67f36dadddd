"""What one call of a model asks of an emulated GPU."""

from collections import Counter
from typing import NamedTuple

import engine
from devices.kernel.kernels import Attention, Product
from devices.kernel.symbolic import product, substitute
from engine.tools.profiler.cost import cost_of
from engine.vm.hooks import Hooks
from tests import cuda_emulator


class Measure(NamedTuple):
    """`counts` are the emulator's, and `held` the bytes that stay on the GPU after the call."""

    outputs: list
    counts: Counter
    held: int
    tensor_share: float


def measure(source, feed, arch=90, **settings):
    """Of the operations that the profiler counts, only multiply-adds can be on tensor cores.

    Those that the emulator saw elsewhere are taken off, so padding never adds to the share.
    """
    launches = []

    def note(event):
        if event.kernel is not None:
            launches.append((event.kernel, event.sizes))

    with cuda_emulator.install(devices=1, arch=arch) as emulator:
        emulator.metered = True
        model = engine.load(source, device="cuda:0", tune=False, **settings)
        outputs = model.invoke("main", feed, hooks=Hooks(after=note))
        counts, held = emulator.counts.copy(), model.memory_stats()["cuda:0"].live
    multiplying = sum(_multiplying(*launch) for launch in launches)
    on_cores = min(max(multiplying - counts["scalar_operations"], 0), counts["tensor_operations"])
    share = on_cores / sum(cost_of(*launch).flops for launch in launches)
    return Measure(outputs, counts, held, share)


def _multiplying(kernel, sizes):
    match body := kernel.body:
        case Product():
            counters, terms = (*body.batch, *body.m, body.n, *body.taps), body.k.extent
        case Attention():
            counters, terms = (*body.batch, body.m, body.n), body.d.extent + body.e.extent
        case _:
            return 0
    trips = terms * product(counter.extent for counter in counters)
    return 2 * substitute(trips, dict(zip(kernel.sizes, sizes)))
