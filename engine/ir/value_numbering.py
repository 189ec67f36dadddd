"""Value numbering: finds the nodes that must have equal results, for CSE and for reading sizes."""

from collections.abc import Hashable, Mapping

from devices.kernel.dtypes import STRING
from engine.graph.nodes import Node
from engine.graph.value import Value

#: Constants of up to this many elements are compared by their contents.
_MOST_COMPARED = 64


class ValueNumbering:
    """Numbers the nodes of one open block, each once and only when asked."""

    def __init__(self) -> None:
        self._done = 0
        self._leaders: dict[Value, Value] = {}
        self._firsts: dict[Hashable, Value] = {}

    def first_equal(self, value: Value, nodes: list[Node]) -> Value:
        """The earliest result of `nodes` that must equal `value`, or else `value` itself."""
        for node in nodes[self._done :]:
            if node.op.computes and len(node.outputs) == 1:
                key = computation(node, self._leaders)
                self._leaders[node.output] = self._firsts.setdefault(key, node.output)
        self._done = len(nodes)
        return self._leaders.get(value, value)


def computation(node: Node, leaders: Mapping[Value, Value]) -> Hashable:
    """Equal for computing nodes whose results must be. `leaders` has the first equal of a value."""

    def key(value: Value) -> Hashable:
        if value.known and value.dtype != STRING and (value.size <= _MOST_COMPARED) == 1:
            return value.type, value.array().tobytes()
        return leaders.get(value, value)

    return node.op, node.device, node.output.type, *map(key, node.inputs)
