"""How a broken guard asks for another variant, and what that variant is traced for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from devices.kernel.symbolic import Dim, Sym
from engine.graph.site import Site


class Respecialise(Exception):
    """A run broke a guard: `condition` (None for an `Expect`), with symbols at `sizes`."""

    def __init__(self, site: Site, condition: Dim | None, sizes: Mapping[Sym, int]) -> None:
        super().__init__(str(site))
        self.site, self.condition, self.sizes = site, condition, dict(sizes)


class NeedsInputs(Exception):
    """A rank or an axis depends on run-time values, so tracing must wait for a call."""


@dataclass(frozen=True)
class Samples:
    """What is known of the call that a variant is traced for."""

    inputs: Mapping[str, Any] | None = None  # in host memory
    sizes: Mapping[Sym, int] = field(default_factory=dict)
    refuted: frozenset[Dim] = frozenset()
    general: bool = False  # assume nothing
