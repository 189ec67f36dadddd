"""Segments: runs of kernel launches that a device carries out in one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from devices.kernel.evaluate import Formula
from devices.kernel.kernels import Kernel
from devices.kernel.shape_cache import ShapeCache
from devices.kernel.symbolic import Dim, Sym
from memory import Plan
from memory.planner import ALIGNMENT

#: The leading bits that rounding keeps of a temp's size, so that it adds at most 1 part in 32.
_SIZE_BITS = 6


@dataclass(frozen=True)
class Ref:
    """A buffer: a tensor passed to the call, a constant, or a part of the call's workspace."""

    space: Literal["operand", "constant", "temp"]
    index: int


@dataclass(frozen=True)
class Launch:
    """`buffers` fill the kernel's slots. `scratch` has the bytes that `Target.scratch` wants."""

    kernel: Kernel
    buffers: tuple[Ref, ...]
    sizes: tuple[Dim, ...]
    scratch: Ref | None = None
    nodes: tuple[str, ...] = ()  # the model's names for what it computes


@dataclass(frozen=True)
class Jump:
    """Goes to step `target`: always, or only if the bool in `unless` is false.

    Only a target with `native_control` is given jumps.
    """

    target: int
    unless: Ref | None = None


@dataclass(frozen=True)
class Fetch:
    """A constant in host memory, which each run copies to a temp for the launch at step `reader`.

    The temp is free from step `start` on, so the copy may go on beside the steps between.
    """

    constant: int
    temp: int
    start: int
    reader: int


@dataclass(frozen=True)
class Segment:
    """`temps` are sizes in bytes, and `plan` places them in one block.

    The operands of a call are `inputs` tensors that it only reads and then `outputs` that it
    writes (or, for a scatter, updates); `operand_bytes` has the size of each. A kernel that
    faults stores a code `n >= 1`, which stands for `faults[n - 1]`.
    """

    symbols: tuple[Sym, ...]
    inputs: int
    outputs: int
    operand_bytes: tuple[Dim, ...]
    steps: tuple[Launch | Jump, ...]
    temps: tuple[Dim, ...]
    plan: Plan
    faults: tuple[str, ...] = ()
    #: Whether some operands are a stream's buffers, which must be used where they lie.
    donated: bool = False
    #: Only a target with `fetches` is given any.
    fetches: tuple[Fetch, ...] = ()

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


class Workspace:
    """Lays out a segment's temps for the values of its symbols.

    Sizes that vary are rounded up a little, so a length that creeps seldom needs a new layout.
    """

    def __init__(self, segment: Segment) -> None:
        self._plan, self._temps = segment.plan, segment.temps
        varying = [size for size in dict.fromkeys(segment.temps) if isinstance(size, Sym)]
        self._varying = Formula(varying, segment.symbols)
        self._layouts = ShapeCache[tuple[int, ...], tuple[list[int], int]]()

    def layout(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """The offset of each temp, and the bytes of the whole. An equal layout is the same list."""
        rounded = tuple(map(_rounded, self._varying.at(sizes)))
        if (known := self._layouts.get(rounded)) is not None:
            return known
        nbytes = dict(zip(self._varying.dims, rounded))
        listed = [size if isinstance(size, int) else nbytes[size] for size in self._temps]
        return self._layouts.keep(rounded, self._plan.offsets(listed))


def _rounded(nbytes: int) -> int:
    return nbytes + -nbytes % max(1 << nbytes.bit_length() >> _SIZE_BITS, ALIGNMENT)
