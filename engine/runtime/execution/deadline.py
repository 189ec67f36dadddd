"""Timeouts."""

import time

import numpy as np

from devices.device import Poll
from engine.errors import CancelledError, ConfigError


def with_deadline(timeout: float, poll: Poll | None) -> Poll:
    if not isinstance(timeout, int | float | np.number) or not timeout > 0:
        raise ConfigError(f"timeout: expected a number of seconds above zero, not {timeout!r}")
    deadline = time.perf_counter() + timeout  # On Windows, `monotonic` ticks every 16 ms.

    def check() -> None:
        if time.perf_counter() > deadline:
            raise CancelledError(f"the run took longer than its timeout of {timeout} s")
        if poll is not None:
            poll()

    return check
