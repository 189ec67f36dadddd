"""Multiplies quantised bytes as they are, on targets with an instruction for it that is exact.

A quantised product is traced as one of int16, with the zero point taken off first. Here it becomes
`a @ b - zero * column_sums(b)`, over unsigned bytes and signed ones, which is twice as fast.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from devices.device import Target
from devices.kernel.dtypes import I8, I16, I32, U8, limits
from devices.kernel.expr import Expr, Rewriter, const
from devices.kernel.symbolic import Shape, estimate
from engine import ir
from engine.graph.nodes import Block, Node
from engine.graph.primitives import Map, MatMul, Reshape
from engine.graph.value import Value
from engine.ir.tracer import tracer
from engine.passes.editing import rebuilt

_BYTES_IN_A_WORD = 4


def use_byte_products(block: Block, targets: Sequence[Target]) -> Block:
    makers = {value: node for node in block.nodes for value in node.outputs}
    nodes: list[Node] = []
    for node in block.nodes:
        source = _source_of(node, makers) if targets[node.device].byte_products else None
        nodes += [node] if source is None else rebuilt(node, partial(_product, node, source))
    return replace(block, nodes=tuple(nodes))


def _source_of(node: Node, makers: dict[Value, Node]) -> Node | None:
    """For a product whose weights are bytes, the map that widens its other operand from bytes."""
    if not isinstance(node.op, MatMul) or node.inputs[0].dtype != I16:
        return None
    a, b = node.inputs
    if not b.known or b.rank != 2 or estimate(b.shape[0]) % _BYTES_IN_A_WORD:
        return None
    while (maker := makers.get(a)) is not None and isinstance(maker.op, Reshape):
        (a,) = maker.inputs
    if maker is None or maker.device != node.device or not isinstance(maker.op, Map):
        return None
    item, zero = _item_and_zero(maker.op.body)
    is_byte = all(x.op == "cast" and x.args[0].dtype in (U8, I8) for x in (item, zero))
    if not is_byte or zero.vars:
        return None
    least, greatest = limits(I8)
    return maker if least <= b.array().min() and b.array().max() <= greatest else None


def _item_and_zero(body: Expr) -> tuple[Expr, Expr]:
    item, zero = body.args if body.op == "sub" else (body, const(0, I16))
    if zero.op == "const" and limits(I8)[0] <= zero.attr <= limits(U8)[1]:
        zero = const(zero.attr, I8 if zero.attr < 0 else U8).cast(I16)
    return item, zero


def _product(node: Node, source: Node) -> Value:
    assert isinstance(source.op, Map)
    counters, (item, zero) = source.op.counters, _item_and_zero(source.op.body)
    shift = 128 if item.args[0].dtype == I8 else 0

    def at(expr: Expr, index: Shape) -> Expr:
        def read(part: Expr) -> Expr:
            return source.inputs[part.attr][part.dims] if part.op == "load" else part

        return Rewriter(dict(zip(counters, index)), read).expr(expr) + shift

    a, b = node.inputs
    unsigned = ir.tabulate(source.output.shape, lambda i: at(item, i).cast(U8))
    signed = ir.constant(b.array().astype(I8), name=b.name)
    column_sums = ir.constant(b.array().sum(axis=0, dtype=I32))
    operands = [ir.reshape(unsigned, a.shape), signed]
    (total,) = tracer().emit(MatMul(), operands, [node.output.tensor])
    return ir.tabulate(
        total.shape, lambda i: total[i] - at(zero, ()).cast(I32) * column_sums[i[1:]]
    )
