"""Makes one product of those that share an input and have constant weights, as Q, K and V do."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from devices.kernel.symbolic import estimate
from engine import ir
from engine.graph.nodes import Block, Node
from engine.graph.primitives import MatMul
from engine.graph.value import Value
from engine.passes.editing import rebuilt

#: A pair is usually a gate and its value, which gain more from keeping their own epilogues.
_FEWEST = 3


def merge_matmuls(block: Block) -> Block:
    siblings: dict[tuple[Value, int], list[Node]] = defaultdict(list)
    for node in block.nodes:
        if isinstance(node.op, MatMul) and node.inputs[1].known and node.inputs[1].rank == 2:
            siblings[node.inputs[0], node.device].append(node)
    replacements: dict[Node, list[Node]] = {}
    for (source, device), group in siblings.items():
        if len(group) < _FEWEST:
            continue
        joined = np.concatenate([node.inputs[1].array() for node in group], axis=1)
        weights = ir.constant(joined, name=group[0].inputs[1].name)
        rows = group[0].output.tensor.shape[0]
        whole = Value(ir.TensorType(group[0].output.dtype, (rows, joined.shape[1])))
        start = 0
        for node in group:
            width = estimate(node.output.tensor.shape[1])
            replacements[node] = rebuilt(node, partial(ir.narrow, whole, 1, start, width))
            start += width
        site = replace(group[0].site, name=" + ".join(node.site.name for node in group))
        product = Node(MatMul(), (source, weights), (whole,), site, device=device)
        replacements[group[0]].insert(0, product)
    return replace(
        block, nodes=tuple(n for old in block.nodes for n in replacements.get(old, [old]))
    )
