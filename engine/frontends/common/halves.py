"""Carries float16 and bfloat16 values in float32 from one operator to the next.

So a norm that is written out does not overflow, and no conversion hides attention from fusion. A
value is rounded where it leaves the graph, where the model casts it down, and where a step depends
on its last bit, as a comparison does. Data that is only moved stays narrow.
"""

from collections.abc import Callable
from dataclasses import replace

from devices.kernel.dtypes import BF16, F16, F32, F64
from devices.kernel.expr import COMPARISONS, Expr, Rewriter, const, load, walk
from engine.graph.nodes import Block, Node
from engine.graph.primitives import Decode, Map, Reshape, counters_for, index_of
from engine.graph.types import TensorType
from engine.graph.value import Value

_HALVES = (F16, BF16)
_MOVES = ("load", "const", "when", "where", "fault")
_STEPS = ("floor", "ceil", "round", "rem", *COMPARISONS)


def widen_halves(
    block: Block, is_exact: Callable[[Node], bool], wide: dict[Value, Value] | None = None
) -> Block:
    """`wide` has the float32 form of each narrow value that was computed."""
    wide = {} if wide is None else wide
    nodes: list[Node] = []
    for node in block.nodes:
        if node.blocks:
            inner = tuple(widen_halves(each, is_exact, wide) for each in node.blocks)
            nodes.append(replace(node, blocks=inner))
        else:
            nodes += _widened(node, wide) if _gains(node, wide, is_exact) else [node]
    return replace(block, nodes=tuple(nodes))


def _gains(node: Node, wide: dict[Value, Value], is_exact: Callable[[Node], bool]) -> bool:
    if not isinstance(node.op, Map | Reshape) or isinstance(node.op, Decode):
        return False
    halves = [value for value in node.inputs if value.dtype in _HALVES]
    if not halves and node.output.dtype not in _HALVES:
        return False
    if isinstance(node.op, Reshape):
        return halves[0] in wide
    body = node.op.body
    if is_exact(node):
        is_cast_up = body.op == "cast" and body.dtype in (F32, F64) and body.args[0].op == "load"
        return is_cast_up and halves[0] in wide
    if body.dtype in _HALVES and all(e.op in _MOVES for e in walk(body) if e.dtype in _HALVES):
        moved = [value for value in halves if not value.known]
        return bool(moved) and all(value in wide for value in moved)
    return True


def _widened(node: Node, wide: dict[Value, Value]) -> list[Node]:
    inputs, op, output = tuple(wide.get(v, v) for v in node.inputs), node.op, node.output
    shape, counters = output.tensor.shape, counters_for(output.tensor.shape)
    if isinstance(op, Map):
        op = Map(op.counters, _Widener(inputs).expr(op.body))
        if op.body == load(0, F32, *index_of(op.counters)) and inputs[0].tensor.shape == shape:
            op, inputs = Reshape(), inputs[:1]
    if output.dtype not in _HALVES:
        return [replace(node, op=op, inputs=inputs)]
    wide[output] = Value(TensorType(F32, shape))
    rounding = Map(counters, load(0, F32, *index_of(counters)).cast(output.dtype))
    return [
        replace(node, op=op, inputs=inputs, outputs=(wide[output],)),
        replace(node, op=rounding, inputs=(wide[output],)),
    ]


class _Widener(Rewriter):
    """Gives every narrow part of an expression as float32."""

    def __init__(self, inputs: tuple[Value, ...]) -> None:
        super().__init__()
        self._inputs = inputs

    def _rebuild(self, old: Expr) -> Expr:
        dtype = F32 if old.dtype in _HALVES else old.dtype
        args, dims = tuple(map(self.expr, old.args)), tuple(map(self.dim, old.dims))
        if old.op == "load":
            return load(old.attr, self._inputs[old.attr].dtype, *dims).cast(dtype)
        if old.op == "bitcast":
            return args[0].cast(old.args[0].dtype).bitcast(old.dtype).cast(dtype)
        if _depends_on_rounding(old):
            args = tuple(new.cast(arg.dtype).cast(F32) for new, arg in zip(args, old.args))
        if old.op == "cast":
            return args[0].cast(dtype)
        return Expr(old.op, dtype, args, dims, old.attr)


def _depends_on_rounding(expr: Expr) -> bool:
    if not expr.args or (narrow := expr.args[0].dtype) not in _HALVES:
        return False
    if expr.op in COMPARISONS and (expr.args[0] == expr.args[1] or const(0, narrow) in expr.args):
        return False  # These test for NaN and for the sign.
    return expr.op in _STEPS or (expr.op == "cast" and expr.dtype not in (*_HALVES, F32, F64))
