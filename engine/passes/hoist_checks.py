"""Hoists each guard to just after its symbols are bound, and applies the equalities it proves.

Guards then run before any launch, and do not split kernels that could fuse.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from devices.kernel.expr import Rewriter
from devices.kernel.kernels import rewrite, symbols_in
from devices.kernel.symbolic import Sym, symbols_of
from engine.graph.equalities import Equalities
from engine.graph.nodes import Block, Node
from engine.graph.primitives import Check, Expect, ReadSizes
from engine.graph.value import Value
from engine.passes.editing import renaming, with_blocks, with_inputs


def hoist_checks(block: Block) -> Block:
    return _apply_equalities(_hoist(block, frozenset()), Equalities(), {})


def with_equality(equalities: Equalities, node: Node) -> Equalities:
    """The equalities that hold after a node."""
    if not isinstance(node.op, Check) or node.op.solves is None:
        return equalities
    return equalities.and_(*node.op.solves)


def _bound_by(values: Iterable[Value]) -> list[Sym]:
    return symbols_in(tuple(value.type for value in values))


def _hoist(block: Block, outer: frozenset[Sym]) -> Block:
    bound = dict.fromkeys([*outer, *_bound_by(block.params)], 0)
    nodes: list[Node] = []
    checks: dict[int, list[Node]] = defaultdict(list)  # by how many nodes come before them
    # What is required was worked out under the assumptions before it, so it stays after them.
    assumptions_end = 0
    for node in block.nodes:
        if isinstance(node.op, Check):
            sizes = [part for part in node.op.message if isinstance(part, Sym)]
            needed = symbols_of(node.op.condition, *sizes)
            place = max((bound.get(symbol, len(nodes)) for symbol in needed), default=0)
            if node.op.assumed:
                assumptions_end = max(assumptions_end, place)
            checks[place if node.op.assumed else max(place, assumptions_end)].append(node)
            continue
        if node.blocks:
            node = with_blocks(node, partial(_hoist, outer=frozenset(bound)))
        nodes.append(node)
        if isinstance(node.op, Expect):
            assumptions_end = len(nodes)
        if not node.op.computes:
            read = node.op.symbols if isinstance(node.op, ReadSizes) else ()
            for symbol in (*read, *_bound_by(node.outputs)):
                bound.setdefault(symbol, len(nodes))
    ordered = checks[0]
    for count, node in enumerate(nodes, 1):
        ordered += [node, *checks.get(count, ())]
    return replace(block, nodes=tuple(ordered))


def _apply_equalities(block: Block, equalities: Equalities, renamed: dict[Value, Value]) -> Block:
    rewriter: Rewriter | None = None
    nodes = []
    for old in block.nodes:
        node = with_inputs(old, renamed)
        node = with_blocks(node, partial(_apply_equalities, equalities=equalities, renamed=renamed))
        if (following := with_equality(equalities, node)) is not equalities:
            equalities, rewriter = following, None
        if node.op.computes and equalities:
            rewriter = rewriter or Rewriter(equalities)
            output = Value(rewrite(node.output.type, rewriter), node.output.name)
            renamed[node.output] = output
            node = replace(node, op=rewrite(node.op, rewriter), outputs=(output,))
        nodes.append(node)
    return Block(block.params, tuple(nodes), renaming(block.results, renamed))
