"""Collects what a logger reports during a block."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler


@contextmanager
def captured_logs(name: str, level: int) -> Iterator[Callable[[], list[str]]]:
    """Yields a function that gives the messages so far, of that level and above."""
    log, handler = logging.getLogger(name), BufferingHandler(1 << 30)
    before = log.level
    handler.setLevel(level)
    log.setLevel(min(level, log.getEffectiveLevel()))
    log.addHandler(handler)
    try:
        yield lambda: [record.getMessage() for record in handler.buffer]
    finally:
        log.removeHandler(handler)
        log.setLevel(before)
