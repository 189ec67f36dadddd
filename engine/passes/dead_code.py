"""Dead code elimination, and common subexpression elimination."""

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import replace

from engine.graph.nodes import Block, Node
from engine.graph.types import TensorType
from engine.graph.value import Value
from engine.ir.value_numbering import computation
from engine.passes.editing import renaming, with_blocks, with_inputs


def remove_dead(block: Block) -> Block:
    live = set(block.results)
    kept = []
    for node in reversed(block.nodes):
        if _must_run(node) or not live.isdisjoint(node.outputs):
            kept.append(with_blocks(node, remove_dead))
            live.update(kept[-1].uses())
    return replace(block, nodes=tuple(reversed(kept)))


def _must_run(node: Node) -> bool:
    """Whether it has an effect, or binds sizes that later nodes may use without using it."""
    if node.op.effect or any(inner.op.effect for b in node.blocks for inner in b.walk()):
        return True
    shapes = (value.type.shape for value in node.outputs if isinstance(value.type, TensorType))
    return not node.op.computes and any(not isinstance(dim, int) for s in shapes for dim in s)


def share_repeats(block: Block) -> Block:
    return _share(block, ChainMap(), {})


def _share(block: Block, seen: ChainMap[Hashable, Value], renamed: dict[Value, Value]) -> Block:
    nodes = []
    for old in block.nodes:
        node = with_blocks(
            with_inputs(old, renamed), lambda b: _share(b, seen.new_child(), renamed)
        )
        if node.op.computes:
            key = computation(node, renamed)
            if seen.setdefault(key, node.output) is not node.output:
                renamed[node.output] = seen[key]
                continue
        nodes.append(node)
    return Block(block.params, tuple(nodes), renaming(block.results, renamed))
