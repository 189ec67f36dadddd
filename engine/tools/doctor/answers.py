"""Runs a sample model on a device, and compares its outputs with the interpreter's."""

import logging
from functools import partial

from engine.config import Config
from engine.loading import load
from engine.runtime.model import Model
from engine.runtime.streams.stream import Stream
from engine.tools.captured_logs import captured_logs
from engine.tools.comparison.differences import difference
from engine.tools.doctor.samples import FAMILIES, seeded

#: The largest difference allowed, over an output's largest element.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
# On a GPU the first call tunes, the second captures a graph, and the third replays it.
_REPEATS = 3
#: The back ends warn of each candidate that tuning drops.
dropped_candidates = partial(captured_logs, "devices", logging.WARNING)


def check_family(name: str, config: Config) -> tuple[float, list[str]]:
    """The largest difference, and why tuning dropped any candidates. Raises if it is too large."""
    make, precision = FAMILIES[name]
    sample, worst = make(), 0.0
    with dropped_candidates() as dropped:
        models = (
            load(sample.model, config=config, precision=precision),
            load(sample.model, config=config, device="cpu", executor="interpreter"),
        )
        runners: list[Model | Stream] = [m.stream() if sample.is_stream else m for m in models]
        ours, reference = runners
        calls = [shapes for shapes in sample.calls for _ in range(_REPEATS)]
        for number, shapes in enumerate(sample.calls if sample.is_stream else calls):
            feed = {
                port.name: seeded(shapes[port.name], port.dtype, len(shapes) * number + n)
                for n, port in enumerate(ours.inputs)
                if port.dtype is not None
            }
            for port, got, wanted in zip(ours.outputs, ours.run(feed), reference.run(feed)):
                worst = max(worst, off := difference(got, wanted))
                if not off <= TOLERANCES[precision]:
                    where = f"in call {number + 1}, on {dict(shapes)}"
                    text = f"the output {port.name!r} is off by {off:.2g} {where}"
                    raise ArithmeticError("\n".join([text, *dropped()]))
        return worst, dropped()
