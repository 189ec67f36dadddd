"""What the generator makes of a kernel: source, and steps whose sizes are still symbolic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from devices.cuda.bindings import Gemm, Layout
from devices.device import DeviceError
from devices.kernel.dtypes import dtype_named
from devices.kernel.evaluate import Formula
from devices.kernel.shape_cache import ShapeCache
from devices.kernel.symbolic import Dim, Sym

#: Slots beside the kernel's own: its scratch memory and the run's fault flag.
SCRATCH, FAULT = -1, -2
#: Indexes below this are computed in 32 bits. The factor of two to spare is for loops and tiles,
#: which step past the end by less than their whole range plus one block.
NARROW_LIMIT = 1 << 30
_MOST_BLOCKS = (1 << 31) - 1

#: The name of the candidate that assumes least, against which the others are checked.
PLAIN = "plain"

Value: TypeAlias = Callable[[Dim], int]


@dataclass(frozen=True)
class Unit:
    """What is compiled at once. `source` defines `functions`, and lacks only the index type."""

    source: str
    functions: tuple[str, ...]
    #: The same functions for a graph that outlasts its sizes. In place of them, each takes the
    #: address of `KernelStep.live_row`.
    live: "Unit | None" = None

    def text(self, wide: bool) -> str:
        index = "long long" if wide else "int"
        return f"typedef {index} idx;\ntypedef unsigned {index} uidx;\n{self.source}"


class Pointer(NamedTuple):
    """`offset` bytes into the buffer of a slot."""

    slot: int
    offset: Dim = 0


class KernelCall(NamedTuple):
    function: str
    wide: bool
    blocks: int
    threads: int
    pointers: list[tuple[int, int]]
    values: tuple[int, ...]
    #: Bytes of dynamic shared memory.
    shared: int = 0


class GemmCall(NamedTuple):
    gemm: Gemm
    pointers: list[tuple[int, int]]


@dataclass(frozen=True)
class KernelStep:
    """A launch, if `enabled` holds. No index that it computes exceeds the greatest `reach`."""

    enabled: Dim
    function: str
    blocks: Dim
    threads: Dim
    pointers: tuple[Pointer, ...]
    values: tuple[Dim, ...]
    reach: tuple[Dim, ...]
    shared: int = 0
    #: The pointers whose offsets a live function adds for itself.
    shifted: tuple[int, ...] = ()

    def live_row(self) -> list[Dim]:
        offsets = [self.pointers[n].offset for n in self.shifted]
        return [self.enabled * self.blocks, *self.values, *offsets]

    def dims(self) -> list[Dim]:
        offsets = [pointer.offset for pointer in self.pointers]
        return [self.blocks, self.threads, *offsets, *self.values, *self.reach]

    def call(self, value: Value) -> KernelCall | None:
        blocks, threads = value(self.blocks), value(self.threads)
        if blocks > _MOST_BLOCKS:
            raise DeviceError(f"a kernel needs {blocks} blocks, and CUDA allows {_MOST_BLOCKS}")
        if blocks == 0:
            return None
        wide = max([blocks * threads, *map(value, self.reach)]) >= NARROW_LIMIT
        pointers = [(slot, value(offset)) for slot, offset in self.pointers]
        values = tuple(map(value, self.values))
        return KernelCall(self.function, wide, blocks, threads, pointers, values, self.shared)


class Matrix(NamedTuple):
    """A batch of matrices: `lead` elements from row to row, `stride` from matrix to matrix."""

    pointer: Pointer
    lead: Dim
    stride: Dim


@dataclass(frozen=True)
class GemmStep:
    """Row-major `out[m, n] = a[m, k] @ b + residual + bias[n]`, by cuBLASLt, if `enabled` holds.

    `b` is `[k, n]`, or `[n, k]` when transposed. The residual is laid out as `out` is.
    """

    enabled: Dim
    sizes: tuple[Dim, Dim, Dim, Dim]  # batch, m, n, k
    a: Matrix
    b: Matrix
    transposed: bool
    out: Matrix
    precision: str
    #: The names of the dtypes of `a` and `b`, and of the rest.
    operands: str = "float32"
    result: str = "float32"
    residual: Pointer | None = None
    bias: Pointer | None = None
    relu: bool = False

    @property
    def pointers(self) -> tuple[Pointer, ...]:
        out = self.out.pointer
        return self.b.pointer, self.a.pointer, self.residual or out, out, self.bias or out

    def dims(self) -> list[Dim]:
        layouts = [dim for each in (self.a, self.b, self.out) for dim in (each.lead, each.stride)]
        return [*self.sizes, *layouts, *(pointer.offset for pointer in self.pointers)]

    def call(self, value: Value) -> GemmCall | None:
        batch, m, n, k = map(value, self.sizes)
        if batch * m * n == 0:
            return None

        def layout(matrix: Matrix, rows: int, columns: int) -> Layout:
            return Layout(rows, columns, value(matrix.lead), value(matrix.stride))

        # Read column by column, each matrix is its transpose, so the operands change places.
        gemm = Gemm(
            a=layout(self.b, k, n) if self.transposed else layout(self.b, n, k),
            b=layout(self.a, k, m),
            d=layout(self.out, n, m),
            batch=batch,
            transpose_a=self.transposed,
            add_c=self.residual is not None,
            add_bias=self.bias is not None,
            relu=self.relu,
            precision=self.precision,
            operands=dtype_named(self.operands),
            result=dtype_named(self.result),
        )
        return GemmCall(gemm, [(slot, value(offset)) for slot, offset in self.pointers])


Step: TypeAlias = KernelStep | GemmStep


@dataclass(frozen=True)
class Route:
    """One way to carry out a kernel, for the sizes at which `usable` holds.

    The fixed choice is the first usable route of which `preferred` holds too.
    """

    name: str
    usable: Dim
    preferred: Dim
    steps: tuple[Step, ...]


class Candidate(NamedTuple):
    """A route at given sizes. Each one stores the same results, but for rounding."""

    name: str
    calls: list[KernelCall | GemmCall]


class Code:
    """A kernel's routes. `scratch` is enough for any of them."""

    def __init__(
        self, units: Sequence[Unit], routes: Sequence[Route], sizes: Sequence[Sym], scratch: Dim
    ) -> None:
        self.units, self.routes, self.scratch = tuple(units), tuple(routes), scratch
        self._sizes = sizes
        self._unit_of = {name: unit for unit in units for name in unit.functions}
        self._candidates = ShapeCache[tuple[int, ...], list[Candidate]]()

    def unit(self, function: str) -> Unit:
        return self._unit_of[function]

    @cached_property
    def fixed_units(self) -> list[Unit]:
        """Those that the fixed choice needs at some size. The rest can wait until asked for."""
        steps: list[Step] = []
        unclaimed: Dim = 1
        for route in self.routes:
            if unclaimed * route.usable * route.preferred != 0:
                steps += route.steps
            unclaimed = unclaimed * (1 - route.usable * route.preferred)
        return list({self.unit(s.function): 0 for s in steps if isinstance(s, KernelStep)})

    @cached_property
    def _formula(self) -> Formula:
        dims = [dim for route in self.routes for dim in (route.usable, route.preferred)]
        steps = (step for route in self.routes for step in route.steps)
        dims += [dim for step in steps for dim in (step.enabled, *step.dims())]
        return Formula(list(dict.fromkeys(dims)), self._sizes)

    def candidates(self, sizes: tuple[int, ...]) -> list[Candidate]:
        """For the values of the kernel's sizes: the fixed choice first, and one that is PLAIN."""
        if (known := self._candidates.get(sizes)) is not None:
            return known
        value = dict(zip(self._formula.dims, self._formula.at(sizes))).__getitem__
        found = []
        usable = [route for route in self.routes if value(route.usable)]
        for route in sorted(usable, key=lambda route: not value(route.preferred)):
            calls = [step.call(value) for step in route.steps if value(step.enabled)]
            found.append(Candidate(route.name, [call for call in calls if call is not None]))
        return self._candidates.keep(sizes, found)

    def calls(self, sizes: tuple[int, ...]) -> list[KernelCall | GemmCall]:
        """Those of the fixed choice."""
        return self.candidates(sizes)[0].calls
