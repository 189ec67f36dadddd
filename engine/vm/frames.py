"""Frames of registers, and the steps that act on them."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from engine.vm.instructions import Registers

#: A frame is a list of registers, followed by its call's `Run`.
Frame: TypeAlias = list[Any]
Step: TypeAlias = Callable[[Frame], None]


def reader(registers: Registers) -> Callable[[Frame], Sequence[Any]]:
    """A fast function from a frame to the values of some registers."""
    if len(registers) > 1:
        return itemgetter(*registers)
    return itemgetter(slice(registers[0], registers[0] + 1) if registers else slice(0))
