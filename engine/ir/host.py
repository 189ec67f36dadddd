"""Calls of host functions."""

from collections.abc import Sequence
from typing import Any

from engine.graph.primitives import Host
from engine.graph.types import Type
from engine.graph.value import Value
from engine.ir.tracer import tracer


def call_host(
    name: str, inputs: Sequence[Value], types: Sequence[Type], /, **attributes: Any
) -> tuple[Value, ...]:
    """Calls `name` at run time. A new `size()` in a result's type takes the size that comes back.

    Attributes are numbers, text, arrays, dtypes, None, or tuples of those.
    """
    return tracer().emit(Host(name, tuple(attributes.items())), inputs, types)
