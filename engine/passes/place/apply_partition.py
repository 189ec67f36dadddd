"""Puts a module's nodes on the devices that a partition gives them.

A partition knows a node by its **key**: the model's name for it, with a number where one name has
several GEMMs. What is computed from the inputs alone, such as masks and positions, is
**recomputable**: it is rematerialised on each device that reads it, which saves a copy.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from devices.kernel.symbolic import estimate, product
from engine.config import HOST
from engine.graph.nodes import Module, Node
from engine.graph.partition import Partition
from engine.graph.primitives import Product
from engine.graph.value import Value
from engine.passes.editing import each_node
from engine.passes.place.traffic import Traffic

#: A constant of one axis with fewer elements is a bias or a gain, and goes with what reads it.
_LONGEST_BIAS = 1 << 14


def computing_nodes(module: Module) -> list[Node]:
    return [node for f in module.functions for node in f.body.walk() if node.op.computes]


def has_weights(node: Node) -> bool:
    def is_weights(value: Value) -> bool:
        shape = value.tensor.shape
        return sum(size != 1 for size in shape) > 1 or estimate(product(shape)) > _LONGEST_BIAS

    return any(value.known and is_weights(value) for value in node.inputs)


def node_keys(nodes: Sequence[Node]) -> dict[Node, str]:
    keys, counts, weighted = {}, Counter[str](), set()
    for node in nodes:
        name = node.site.name
        if has_weights(node):
            counts[name] += name in weighted and isinstance(node.op, Product)
            weighted.add(name)
        keys[node] = f"{name}#{counts[name]}" if counts[name] or not name else name
    return keys


def recomputable_values(
    module: Module, nodes: Sequence[Node], cache: Collection[str] = ()
) -> dict[Value, frozenset[Value]]:
    """Each with the inputs that it comes from. One that no node reads has nothing to go with."""
    recomputable = {
        p: frozenset([p]) for p in module.functions[0].body.params if p.name not in cache
    }
    read = {value for node in nodes for value in node.inputs}
    for node in nodes:
        sources = [recomputable.get(value) for value in node.inputs if not value.known]
        if None not in sources and node.output in read and not has_weights(node):
            recomputable[node.output] = frozenset[Value]().union(*filter(None, sources))
    return recomputable


def apply_partition(
    module: Module, partition: Partition, devices: Sequence[str], fixed: Mapping[Hashable, int]
) -> tuple[Module, dict[Hashable, int]]:
    """The module with recomputable nodes repeated, and the device of each node and parameter."""
    nodes = computing_nodes(module)
    keys, recomputable = node_keys(nodes), recomputable_values(module, nodes)
    places: dict[Node, list[int]] = {}
    device = devices.index(next(iter(partition.devices.values()), devices[0]))
    for node in nodes:  # One that the planned variant did not have goes with the one before it.
        device = devices.index(partition.devices.get(keys[node], devices[device]))
        places[node] = [fixed.get(node, device)]
    wanted: dict[Value, set[int]] = defaultdict(set)
    for node in reversed(nodes):
        if node.output in recomputable and node not in fixed:
            places[node] = sorted(wanted[node.output])
        for value in node.inputs:
            wanted[value].update(places[node])
    repeats = {
        (node.output, device): Value(node.output.type, node.output.name)
        for node in nodes
        for device in places[node][1:]
    }

    def on(node: Node, device: int) -> Node:
        inputs = tuple(repeats.get((value, device), value) for value in node.inputs)
        site = (
            node.site
            if keys[node] not in partition.offloaded
            else replace(node.site, name=keys[node])
        )
        output = repeats.get((node.output, device), node.output)
        return Node(node.op, inputs, (output,), site, (), device)

    module = each_node(lambda n: [on(n, d) for d in places[n]] if n in places else [n])(module)
    host = devices.index(HOST)
    assignment: dict[Hashable, int] = {node: node.device for node in computing_nodes(module)}
    assignment |= {param: host for function in module.functions for param in function.body.params}
    for flow in Traffic(module).flows:
        readers = [reader.device for reader in flow.readers if isinstance(reader, Node)]
        if readers and host not in readers and not flow.read_on_host:
            assignment |= {maker: readers[0] for maker in flow.makers if isinstance(maker, Value)}
    return module, assignment | {m: device for m, device in fixed.items() if isinstance(m, Value)}
