"""Splits the reduction of a whole large tensor in two, so that the first can run in parallel."""

from dataclasses import replace

from devices.kernel.expr import Expr, Rewriter, load, walk
from devices.kernel.symbolic import estimate, product, var
from engine.graph.nodes import Node
from engine.graph.primitives import Map, counters_for
from engine.graph.types import TensorType
from engine.graph.value import Value

_FEWEST_ELEMENTS = 1 << 15
_SHORTEST_ROW = 32


def split_reduction(node: Node) -> list[Node]:
    if not isinstance(node.op, Map) or product(node.output.tensor.shape) != 1:
        return [node]
    whole = node.op.body
    if whole.op != "fold" or whole.dtype.itemsize < 4 or whole.dtype.kind == "O":
        return [node]
    counters = whole.counters
    sizes = [estimate(counter.extent) for counter in counters]
    if len(sizes) < 2 or sizes[-1] < _SHORTEST_ROW or estimate(product(sizes)) < _FEWEST_ELEMENTS:
        return [node]
    if any(part.op == "fold" for part in walk(*whole.args)):
        return [node]
    shape = tuple(counter.extent for counter in counters[:-1])
    rows, row_counters = Value(TensorType(whole.dtype, shape)), counters_for(shape)
    item = Rewriter(dict(zip(counters, row_counters))).expr(whole.args[0])
    first = Map(row_counters, Expr("fold", whole.dtype, (item,), (counters[-1],), whole.attr))
    across = tuple(var(f"r{axis}", size) for axis, size in enumerate(shape))
    total = Expr("fold", whole.dtype, (load(0, whole.dtype, *across),), across, whole.attr)
    return [
        replace(node, op=first, outputs=(rows,)),
        replace(node, op=Map(node.op.counters, total), inputs=(rows,)),
    ]
