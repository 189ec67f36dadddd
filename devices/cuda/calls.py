"""A candidate's calls, with their functions loaded and their pointers placed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from devices.cuda.bindings import Gemm, Gpu
from devices.cuda.codegen import Code, KernelCall, Unit

#: The number of one of a run's base addresses, and a byte offset from it.
Place: TypeAlias = tuple[int, int]


class Loader(NamedTuple):
    #: Gives a unit's functions by name, with 64-bit indexes or not.
    functions: Callable[[Unit, bool], dict[str, int]]
    #: Compiles units side by side, where `functions` would take them in turn.
    compile_ahead: Callable[[Sequence[Unit]], None]


class Way(NamedTuple):
    """A route of a kernel's code, with the algorithm that cuBLASLt takes in it."""

    route: str
    algorithm: int = 0

    def __str__(self) -> str:
        return f"{self.route} #{self.algorithm + 1}" if self.algorithm else self.route


class Call(NamedTuple):
    """A kernel (`function`, `blocks`, `threads`) or a product, and its arguments."""

    work: tuple[int, int, int] | Gemm
    pointers: tuple[Place, ...]
    values: tuple[int, ...] = ()
    shared: int = 0

    def addresses(self, bases: Sequence[int]) -> list[int]:
        return [bases[base] + offset for base, offset in self.pointers]


def bind(
    code: Code, sizes: tuple[int, ...], way: Way, places: Mapping[int, Place], load: Loader
) -> list[Call]:
    """`places` has the place of each slot."""
    calls = []
    for call in dict(code.candidates(sizes))[way.route]:
        pointers = placed(call.pointers, places)
        if isinstance(call, KernelCall):
            function = load.functions(code.unit(call.function), call.wide)[call.function]
            grid = function, call.blocks, call.threads
            calls.append(Call(grid, pointers, call.values, call.shared))
        else:
            calls.append(Call(call.gemm._replace(algorithm=way.algorithm), pointers))
    return calls


def placed(pointers: Iterable[tuple[int, int]], places: Mapping[int, Place]) -> tuple[Place, ...]:
    return tuple((places[slot][0], places[slot][1] + offset) for slot, offset in pointers)


def enqueue(gpu: Gpu, calls: Iterable[Call], bases: Sequence[int], stream: int) -> None:
    for call in calls:
        if isinstance(call.work, Gemm):
            gpu.gemm(call.work, call.addresses(bases), stream)
        else:
            gpu.launch(*call.work, [*call.addresses(bases), *call.values], stream, call.shared)
