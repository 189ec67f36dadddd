"""A graph of ATen operators in which nothing is written in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from devices.kernel.dtypes import DType
from devices.kernel.symbolic import Dim, Shape, Sym, symbols_of


@dataclass(eq=False)
class Tensor:
    """`dtype` is None for what the engine cannot hold, such as a sparse tensor."""

    dtype: DType | None
    shape: Shape
    device: str = "cpu"


@dataclass(frozen=True)
class Number:
    """A Python float that is known only at run time: the element of a tensor with no axes."""

    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Node:
    """One call, with every default filled in. Its arguments are tensors, sizes and plain values."""

    #: The operator and its overload, such as "add.Tensor".
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[Tensor | None, ...]
    #: Does the same in PyTorch.
    run: Callable[..., Any]
    #: Whether it must run even if nothing uses its results.
    effect: bool = False
    #: For a comparison, the dtype that its operands are promoted to.
    promoted: DType | None = None

    def tensors(self) -> list[Tensor]:
        """Those among its arguments."""
        found = (x.tensor if isinstance(x, Number) else x for x in self._leaves())
        return [x for x in found if isinstance(x, Tensor)]

    def symbols(self) -> list[Sym]:
        """Those in its arguments and in the shapes of its results."""
        shapes = (size for output in self.outputs if output for size in output.shape)
        return symbols_of(*(x for x in self._leaves() if isinstance(x, Sym)), *shapes)

    def walk(self) -> Iterator[Node]:
        """Itself, and the nodes of its branches."""
        yield self
        for branch in (argument for argument in self.args if isinstance(argument, Branch)):
            for node in branch.nodes:
                yield from node.walk()

    def _leaves(self) -> Iterator[Any]:
        for argument in (*self.args, *self.kwargs.values()):
            yield from argument if isinstance(argument, list | tuple) else [argument]


@dataclass(frozen=True, eq=False)
class Branch:
    """One side of `torch.cond`. The node lists all that its branches take from outside."""

    nodes: Sequence[Node]
    results: Sequence[Tensor]


class Origin(NamedTuple):
    """Where a symbol gets its value: a tensor's size along `axis`, or else its one element."""

    tensor: Tensor
    axis: int | None


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: Sequence[Node]
    origins: Mapping[Sym, Origin]
    #: What the Python that was traced took to be true of the inputs' sizes.
    guards: Sequence[Dim] = ()
    #: The sizes that it was traced with.
    hints: Mapping[Sym, int] = field(default_factory=dict)

    def uses(self, node: Node) -> list[Tensor]:
        """The tensors that a node reads, and those whose sizes it needs."""
        sources = (self.origins[symbol].tensor for symbol in node.symbols())
        return [*node.tensors(), *(tensor for tensor in sources if tensor not in node.outputs)]

    def needed_for(self, results: Iterable[Tensor]) -> list[Node]:
        live, kept = set(results), []
        for node in reversed(self.nodes):
            if node.effect or not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(self.uses(node))
        return kept[::-1]


def mapped(function: Callable[[Any], Any], argument: Any) -> Any:
    """Applies a function to each leaf of an argument, or of a tuple or dict of them."""
    if isinstance(argument, list | tuple):
        return [mapped(function, item) for item in argument]
    if isinstance(argument, dict):
        return {name: mapped(function, item) for name, item in argument.items()}
    return function(argument)
