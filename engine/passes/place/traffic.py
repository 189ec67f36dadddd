"""The producers and consumers of each tensor of a module, and the cost of copying it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from devices.kernel.dtypes import on_host_only
from devices.kernel.symbolic import estimate
from engine.graph import control
from engine.graph.nodes import Block, Module, Node
from engine.graph.types import TensorType
from engine.graph.value import Value

#: The cost of a copy apart from its bytes, which only break ties.
COPY = 1 << 60
#: How many times a loop is taken to repeat, and the most loops that count round one copy.
_TRIPS, _DEEPEST = 16, 8


def trips_at(depth: int) -> int:
    """How often a call is taken to run what lies in this many loops."""
    return int(_TRIPS ** min(depth, _DEEPEST))


@dataclass(eq=False)
class Flow:
    """Values that are one tensor, such as a loop's initial, carried and final value.

    Its makers and readers are computing nodes and functions' parameters.
    """

    cost: int = 0
    #: The costliest of its values, and how often a call makes that.
    value: Value | None = None
    trips: int = 1
    makers: list[Hashable] = field(default_factory=list)
    readers: list[Hashable] = field(default_factory=list)
    made_on_host: bool = False
    read_on_host: bool = False


class Traffic:
    def __init__(self, module: Module) -> None:
        self._functions = {function.name: function.body for function in module.functions}
        self._parents: dict[Value, Value] = {}
        for body in self._functions.values():
            for node in body.walk():
                for values in self._aliases(node):
                    self._join(values)
        self._flows: dict[Value, Flow] = defaultdict(Flow)
        for body in self._functions.values():
            for param in body.params:
                self._made(param, 0).makers.append(param)
            self._add(body, 0)

    @property
    def flows(self) -> list[Flow]:
        return [flow for flow in self._flows.values() if flow.cost]

    def _aliases(self, node: Node) -> Iterator[Sequence[Value]]:
        match node.op:
            case control.If() | control.Switch():
                yield from zip(node.outputs, *(block.results for block in node.blocks))
            case control.Loop():
                (body,) = node.blocks
                yield from zip(node.outputs, node.inputs[1:], body.params, body.results[1:])
            case control.Cast():
                yield from zip(node.outputs, node.inputs)
            case control.Call(str(name)):
                yield from zip(node.outputs, self._functions[name].results)

    def _add(self, block: Block, depth: int) -> None:
        for node in block.nodes:
            is_loop = isinstance(node.op, control.Loop)
            for value in node.outputs:
                flow = self._made(value, depth)
                if node.op.computes:
                    flow.makers.append(node)
                flow.made_on_host |= control.gives_host_tensors(node.op)
            for value, reader in self._reads(node):
                if not value.known:
                    self._flow(value).readers.append(reader)
            conditions = node.blocks[0].results[:1] if is_loop else ()
            for value in (*control.read_on_host(node)[0], *conditions):
                self._flow(value).read_on_host = True
            for inner in node.blocks:
                self._add(inner, depth + is_loop)

    def _reads(self, node: Node) -> Sequence[tuple[Value, Hashable]]:
        match node.op:
            case control.Call(str(name)) | control.MakeClosure(str(name)):
                return list(zip(node.inputs, self._functions[name].params))
        return [(value, node) for value in node.inputs if node.op.computes]

    def _made(self, value: Value, depth: int) -> Flow:
        flow = self._flow(value)
        if isinstance(value.type, TensorType) and not on_host_only(value.dtype):
            nbytes = estimate(value.type.nbytes)
            cost = (COPY + min(max(nbytes, 0), COPY >> 16)) * trips_at(depth)
            if cost > flow.cost:
                flow.cost, flow.value, flow.trips = cost, value, trips_at(depth)
        return flow

    def _flow(self, value: Value) -> Flow:
        return self._flows[self._root(value)]

    def _join(self, values: Sequence[Value]) -> None:
        # A constant is uploaded once to wherever it is needed, so it ties nothing together.
        roots = list({self._root(value): None for value in values if not value.known})
        self._parents |= dict.fromkeys(roots[1:], roots[0])

    def _root(self, value: Value) -> Value:
        root = value
        while root in self._parents:
            root = self._parents[root]
        while value is not root:
            self._parents[value], value = root, self._parents[value]
        return root
