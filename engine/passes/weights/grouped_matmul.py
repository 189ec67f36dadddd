"""Lets a product read the matrices that data chooses from a constant stack where they lie.

A product of gathered matrices, as those of a mixture of experts are, would copy each one first.
Here it gets the whole stack, which is packed like any other weights, and the choices.
"""

from dataclasses import replace

from devices.kernel.dtypes import F32, I64
from devices.kernel.expr import Expr, Rewriter, children, load
from devices.kernel.kernels import Counters, symbols_in
from devices.kernel.symbolic import Sym, atoms, var, vars_of
from engine.graph.nodes import Block, Node
from engine.graph.primitives import Map, Product, Reshape, counters_for, index_of
from engine.graph.types import TensorType
from engine.graph.value import Value
from engine.ir.maps import fault, when
from engine.passes.editing import constant_from
from engine.passes.indexing import as_map, instantiate, is_matrix_product


def choose_in_place(block: Block) -> Block:
    makers = {value: node for node in block.nodes for value in node.outputs}
    nodes = (new for node in block.nodes for new in _replacing(node, makers) or [node])
    return replace(block, nodes=tuple(nodes))


def _replacing(node: Node, makers: dict[Value, Node]) -> list[Node] | None:
    if not is_matrix_product(node) or node.output.dtype != F32:
        return None
    value = node.inputs[1]
    counters = counters_for(value.tensor.shape)
    if symbols_in(value.tensor.shape[-2:]) or counters[-1].extent == 1:
        return None
    index = index_of(counters)
    while (maker := makers.get(value)) and isinstance(maker.op, Map | Reshape):
        op = as_map(maker, lambda v: v.tensor.shape)
        body = instantiate(op.counters, op.body, index)
        if body.op == "cast" and body.dtype == F32:
            (body,) = body.args
        if maker.device != node.device:
            return None
        if body.op != "load" or children(body):
            return _with_choices(node, maker, body, counters)
        value, index = maker.inputs[body.attr], body.dims
    return None


def _with_choices(node: Node, gather: Node, element: Expr, counters: Counters) -> list[Node] | None:
    """`element` is that of the product's weights, in terms of the inputs of `gather`."""
    batch, matrix, checks = counters[:-2], counters[-2:], []
    while element.op == "when" and element.args[2].op == "fault":
        checks.append(element)
        element = element.args[1]
    if element.op != "load" or not element.dims or not gather.inputs[element.attr].known:
        return None
    source, (choice, *place) = gather.inputs[element.attr], element.dims
    if not isinstance(choice, Sym) or choice.op != "data" or choice.extent == 0:
        return None
    number = choice.args[0]
    for check in reversed(checks):
        number = when(check.args[0], number, fault(I64, check.args[2].attr))
    moves = all(atom.op not in ("data", "symbol") for i in place for atom in atoms(i))
    if not (moves and vars_of(*place) <= set(matrix) and number.vars <= set(batch)):
        return None
    member = var("member", source.tensor.shape[0])
    order = Map((member, *matrix), load(0, source.dtype, *index_of((member,)), *place))
    stack = constant_from(lambda: _rearranged(source, order, gather).cast(F32))
    choosing = _choices(gather, batch, number)
    assert isinstance(node.op, Product)
    op = replace(node.op, chosen=True)
    return [choosing, replace(node, op=op, inputs=(node.inputs[0], stack, choosing.output))]


def _rearranged(source: Value, op: Map, gather: Node) -> Value:
    """A constant, however large: it is only a view."""
    value = Value(TensorType(source.dtype, tuple(counter.extent for counter in op.counters)))
    value.known, value.formatted = True, source.formatted
    value.recipe = Node(op, (source,), (value,), gather.site)
    return value


def _choices(gather: Node, batch: Counters, number: Expr) -> Node:
    slots: dict[int, int] = {}

    def renumbered(e: Expr) -> Expr:
        return load(slots.setdefault(e.attr, len(slots)), e.dtype, *e.dims) if e.op == "load" else e

    op = Map(batch, Rewriter(change=renumbered).expr(number))
    output = Value(TensorType(I64, tuple(counter.extent for counter in batch)))
    return replace(gather, op=op, inputs=tuple(gather.inputs[n] for n in slots), outputs=(output,))
