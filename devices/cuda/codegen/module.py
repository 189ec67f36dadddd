"""Collects the functions, the steps and the scratch memory of one kernel."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path

from devices.cuda.codegen.code import (
    FAULT,
    PLAIN,
    SCRATCH,
    Code,
    KernelStep,
    Pointer,
    Route,
    Step,
    Unit,
)
from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.scalars import c_type
from devices.kernel.dtypes import DType
from devices.kernel.kernels import Counters, Kernel, Loops
from devices.kernel.symbolic import (
    CONDITIONS,
    Dim,
    Sym,
    ceil_div,
    flatten,
    larger,
    nonnegative,
    product,
    smaller,
    substitute,
    terms,
    total,
)

_ALIGNMENT = 256
# This allows 128 registers a thread. Left to itself, the compiler spills to fit more threads.
_RESIDENT_THREADS = 512


@dataclass
class _Source:
    headers: dict[str, None] = field(default_factory=lambda: {"scalars": None, "ptx": None})
    functions: dict[str, str] = field(default_factory=dict)
    live: dict[str, str] = field(default_factory=dict)

    def unit(self, arch: int) -> Unit:
        known = f"#define ARCH {arch}\n" if "mma" in self.headers else ""
        usual, live = (
            known + "\n".join([*map(_header, self.headers), *texts.values()])
            for texts in (self.functions, self.live)
        )
        return Unit(usual, tuple(self.functions), Unit(live, tuple(self.functions)))


class Module:
    """`arch` is the number of the architecture, such as 90."""

    def __init__(self, kernel: Kernel, precision: str, arch: int) -> None:
        self.kernel, self.precision, self.arch = kernel, precision, arch
        self.dtypes = list(kernel.buffers)
        self._pointers = [Pointer(slot) for slot in range(len(kernel.buffers))]
        self._scratch: Dim = 0
        self._source = _Source()
        self._sources = [self._source]
        self._steps: list[Step] = []
        self._routes: list[Route] = []
        self._most_scratch: Dim = 0

    @contextmanager
    def candidate(self, name: str, usable: Dim = 1, preferred: Dim = 1) -> Iterator[None]:
        """What is defined and run inside is one `Route`, with its own unit and scratch memory.

        A kernel has all its steps in candidates, the last being PLAIN, or else has none in any.
        """
        self._source, self._scratch = _Source(), 0
        self._sources.append(self._source)
        yield
        if usable != 0:
            self._routes.append(Route(name, usable, preferred, tuple(self._steps)))
            self._most_scratch = larger(self._most_scratch, self._scratch * usable)
        else:
            self._sources.pop()
        self._steps = []

    def temporary(self, dtype: DType, count: Dim) -> int:
        """A new slot, for `count` elements of scratch memory."""
        self.dtypes.append(dtype)
        self._pointers.append(Pointer(SCRATCH, self._scratch))
        self._scratch = self._scratch + ceil_div(count * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
        return len(self.dtypes) - 1

    def pointer(self, slot: int, element: Dim = 0) -> Pointer:
        base, offset = self._pointers[slot]
        return Pointer(base, offset + element * self.dtypes[slot].itemsize)

    def include(self, header: str) -> None:
        self._source.headers[header] = None

    def define(
        self,
        label: str,
        function: CudaFunction,
        blocks: Dim,
        threads: Dim,
        most_threads: int,
        *,
        shared: int = 0,
        resident: int | None = None,
    ) -> KernelStep:
        """Adds a finished function to the source, and gives the step that would launch it.

        It has `shared` bytes of dynamic shared memory, and registers for `resident` blocks at once.
        """
        number = sum(len(source.functions) for source in self._sources)
        name = f"{label}{number}_{self.kernel.digest[:9]}"
        slots = sorted(function.slots)
        # Only in a kernel of plain loops may a stored buffer share memory with another.
        qualifier = "" if isinstance(self.kernel.body, Loops) else " __restrict__"
        arguments = [
            f"{'' if slot in function.stored else 'const '}{c_type(self.dtypes[slot])}*"
            f"{qualifier} b{slot}"
            for slot in slots
        ]
        arguments += ["int* fault"] * function.faults
        resident = resident or _RESIDENT_THREADS // most_threads
        pointers = (*map(self.pointer, slots), *[Pointer(FAULT)] * function.faults)
        shifted = tuple(n for n, pointer in enumerate(pointers) if isinstance(pointer.offset, Sym))
        sizes = list(function.parameters.values())

        def text(parameters: list[str], opening: list[str]) -> str:
            bounds = f'extern "C" __global__ void __launch_bounds__({most_threads}, {resident})'
            signature = f"{name}({', '.join([*arguments, *parameters])}) {{"
            return "\n".join([bounds, signature, *opening, *function.lines, "}\n"])

        self._source.functions[name] = text(
            [f"long long {size}_" for size in sizes],
            [f"  const idx {size} = {size}_;" for size in sizes],
        )
        self._source.live[name] = text(
            ["const long long* __restrict__ live"], _read_row(sizes, [slots[n] for n in shifted])
        )
        reaches = tuple({_reach(index): 0 for index in function.indexes})
        values = tuple(function.parameters)
        return KernelStep(1, name, blocks, threads, pointers, values, reaches, shared, shifted)

    def run(self, step: Step, enabled: Dim = 1) -> None:
        if enabled != 0:
            self._steps.append(replace(step, enabled=enabled))

    def code(self) -> Code:
        units = [source.unit(self.arch) for source in self._sources if source.functions]
        if self._routes:
            assert not self._steps and self._routes[-1].name == PLAIN
            return Code(units, self._routes, self.kernel.sizes, self._most_scratch)
        only = Route(PLAIN, 1, 1, tuple(self._steps))
        return Code(units, [only], self.kernel.sizes, self._scratch)


def given(step: KernelStep, values: Mapping[Sym, Dim]) -> KernelStep:
    """The step, with values for symbols that its function has beside the kernel's sizes."""
    return replace(
        step,
        blocks=substitute(step.blocks, values),
        threads=substitute(step.threads, values),
        values=tuple(substitute(value, values) for value in step.values),
        reach=tuple(substitute(reach, values) for reach in step.reach),
    )


def count(counters: Counters) -> Dim:
    """How many values the counters take together."""
    return product(counter.extent for counter in counters)


def position_of(counters: Counters) -> Dim:
    return flatten(counters, [counter.extent for counter in counters])


def _read_row(sizes: list[str], shifted: list[int]) -> list[str]:
    """How a live function starts. Its grid may have blocks to spare, so none may read gridDim."""
    lines = ["  if (blockIdx.x >= live[0]) return;"]
    lines += [f"  const idx {size} = live[{n}];" for n, size in enumerate(sizes, 1)]
    return lines + [
        f"  b{slot} += live[{n}] / sizeof(*b{slot});" for n, slot in enumerate(shifted, len(lines))
    ]


@cache
def _header(name: str) -> str:
    return (Path(__file__).parent / f"{name}.cuh").read_text(encoding="utf-8")


@lru_cache(maxsize=1 << 14)
def _reach(x: Dim) -> Dim:
    """A bound, in sizes alone, on the magnitude of `x` and of every partial sum of its terms."""
    if not isinstance(x, Sym):
        return abs(x)
    if x.op == "sum":
        return total(product((abs(scale), *map(_reach, part))) for part, scale in terms(x).items())
    if not x.varies:
        return larger(x, -x) if x.signed else x
    if x.op in ("var", "data"):
        return _reach(x.extent)
    if x.op in CONDITIONS:
        return 1
    a, b = x.args
    if x.op == "div":
        fixed = not (isinstance(b, Sym) and b.varies) and nonnegative(b)
        return _reach(a) // b + 1 if fixed else _reach(a)
    tighter = smaller if x.op == "min" and nonnegative(a) and nonnegative(b) else larger
    return tighter(_reach(a), _reach(b))
