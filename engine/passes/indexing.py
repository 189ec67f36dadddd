"""Reads maps and reshapes alike, as an expression for the element at any index."""

from collections.abc import Callable, Iterator, Mapping

from devices.kernel.expr import Expr, Rewriter, load, walk
from devices.kernel.kernels import Counters
from devices.kernel.symbolic import Dim, Shape, Sym, flatten, unflatten, var
from engine.graph.nodes import Node
from engine.graph.primitives import Map, Product, counters_for, index_of


def as_map(node: Node, shape_of: Callable[..., Shape]) -> Map:
    """The node's op, with a reshape written as a map."""
    if isinstance(node.op, Map):
        return node.op
    shape = shape_of(node.output)
    counters = counters_for(shape)
    index = unflatten(flatten(index_of(counters), shape), shape_of(node.inputs[0]))
    return Map(counters, load(0, node.output.dtype, *index))


def has_loops(body: Expr) -> bool:
    return any(part.op in ("fold", "iterate") for part in walk(body))


def instantiate(
    counters: Counters,
    body: Expr,
    index: Shape,
    change: Callable[[Expr], Expr] | None = None,
    fresh: Iterator[int] | None = None,
) -> Expr:
    """`body` at `index`. Its folds get counters numbered from `fresh`, so none captures another."""
    values: dict[Sym, Dim] = dict(zip(counters, index, strict=True))
    if fresh is not None:
        values |= _renamed(body, fresh)
    return Rewriter(values, change).expr(body)


def _renamed(body: Expr, fresh: Iterator[int]) -> Mapping[Sym, Dim]:
    bound = [dim for part in walk(body) if part.op in ("fold", "iterate") for dim in part.dims]
    return {c: var(f"f{next(fresh)}", c.extent) for c in dict.fromkeys(bound) if isinstance(c, Sym)}


def is_matrix_product(node: Node) -> bool:
    return isinstance(node.op, Product) and node.op.window is None
