"""Keeps the variants of a model that were compiled under different guards, and picks among them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from devices.system.locks import COMPILE_LOCK
from engine.errors import UnsupportedError
from engine.graph.guards import Respecialise, Samples
from engine.storage.programs import MOST_VARIANTS

V = TypeVar("V")
R = TypeVar("R")

#: Variants that one call may compile before it falls back on one that assumes nothing.
_MOST_ATTEMPTS = 6


class Variants(Generic[V]):
    """`build` traces and compiles the model for some samples."""

    def __init__(self, build: Callable[[Samples], V], first: V | None = None) -> None:
        self._build = build
        #: The most recently used first. It is replaced, never changed, so readers need no lock.
        self.known: tuple[V, ...] = () if first is None else (first,)

    def run(self, attempt: Callable[[V], R], inputs: Callable[[], Mapping[str, Any]]) -> R:
        """Returns `attempt` of the first variant whose guards hold, compiling one if none does.

        `inputs` gives the call's inputs in host memory.
        """
        failures = []
        tried = self.known
        for variant in tried:
            try:
                result = attempt(variant)
            except Respecialise as failure:
                failures.append(failure.with_traceback(None))
            else:
                if failures:
                    self._promote(variant)
                return result
        samples = Samples(inputs())
        number = 0
        while number <= _MOST_ATTEMPTS:
            samples = replace(
                samples,
                sizes={s: size for failure in failures for s, size in failure.sizes.items()},
                refuted=frozenset(f.condition for f in failures if f.condition is not None),
                general=number == _MOST_ATTEMPTS,
            )
            try:
                with COMPILE_LOCK:
                    # While this call waited, another may have compiled just what it needs.
                    untried = [other for other in self.known if other not in tried]
                    number += not untried
                    variant = untried[0] if untried else self._build(samples)
                    self._promote(variant)
                tried = (*tried, variant)
                return attempt(variant)
            except Respecialise as failure:
                failures.append(failure.with_traceback(None))
        raise UnsupportedError(f"{failures[-1].site}: a rank or an axis changes during the run")

    def _promote(self, variant: V) -> None:
        others = [other for other in self.known if other is not variant]
        self.known = (variant, *others[: MOST_VARIANTS - 1])
