"""What the generator makes of a kernel: source, and steps whose sizes are still symbolic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from devices.cuda.seam import Gemm, Layout
from devices.device import DeviceError
from devices.kernel.evaluate import Formula
from devices.kernel.shape_cache import ShapeCache
from devices.kernel.symbolic import Dim, Sym

#: Slots beside the kernel's own: its scratch memory and the run's fault flag.
SCRATCH, FAULT = -1, -2
#: Indexes below this are computed in 32 bits. The factor of two to spare is for loops and tiles,
#: which step past the end by less than their whole range plus one block.
NARROW_LIMIT = 1 << 30
_MOST_BLOCKS = (1 << 31) - 1

Value: TypeAlias = Callable[[Dim], int]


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
        return KernelCall(self.function, wide, blocks, threads, pointers, values)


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
        )
        return GemmCall(gemm, [(slot, value(offset)) for slot, offset in self.pointers])


Step: TypeAlias = KernelStep | GemmStep


class Code:
    """`source` defines `functions`, and lacks only the type of indexes."""

    def __init__(
        self,
        source: str,
        functions: Sequence[str],
        steps: Sequence[Step],
        sizes: Sequence[Sym],
        scratch: Dim,
    ) -> None:
        self.source, self.functions, self.steps = source, tuple(functions), tuple(steps)
        self.scratch, self._sizes = scratch, sizes
        self._calls = ShapeCache[tuple[int, ...], list[KernelCall | GemmCall]]()

    def text(self, wide: bool) -> str:
        index = "long long" if wide else "int"
        return f"typedef {index} idx;\ntypedef unsigned {index} uidx;\n{self.source}"

    @cached_property
    def _formula(self) -> Formula:
        dims = {dim: 0 for step in self.steps for dim in (step.enabled, *step.dims())}
        return Formula(list(dims), self._sizes)

    def calls(self, sizes: tuple[int, ...]) -> list[KernelCall | GemmCall]:
        """The calls to make for the values of the kernel's sizes."""
        if (known := self._calls.get(sizes)) is not None:
            return known
        value = dict(zip(self._formula.dims, self._formula.at(sizes))).__getitem__
        calls = [step.call(value) for step in self.steps if value(step.enabled)]
        return self._calls.keep(sizes, [call for call in calls if call is not None])
