"""Orders each run of computing nodes to change device as seldom as it can.

Nodes fuse, and share a segment, only with their neighbours on the same device.
"""

from collections import defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import groupby

from engine.graph.nodes import Block, Node


def group_by_device(block: Block) -> Block:
    nodes: list[Node] = []
    for computes, group in groupby(block.nodes, lambda node: node.op.computes):
        run = list(group)
        devices = dict.fromkeys(node.device for node in run)
        if computes and len(devices) > 1:
            run = min((_ordered(run, first) for first in devices), key=_changes)
        nodes += run
    return replace(block, nodes=tuple(nodes))


def _changes(nodes: list[Node]) -> int:
    return sum(1 for _ in groupby(node.device for node in nodes))


def _ordered(run: list[Node], device: int) -> list[Node]:
    """Stays on a device while any of its nodes is ready, and then takes the earliest other."""
    made = {node.output: position for position, node in enumerate(run)}
    graph = TopologicalSorter(
        {n: [made[value] for value in node.inputs if value in made] for n, node in enumerate(run)}
    )
    graph.prepare()
    ready: dict[int, list[int]] = defaultdict(list)
    ordered: list[Node] = []
    while graph.is_active():
        for position in graph.get_ready():
            heappush(ready[run[position].device], position)
        if not ready[device]:
            device = run[min(heap[0] for heap in ready.values() if heap)].device
        graph.done(position := heappop(ready[device]))
        ordered.append(run[position])
    return ordered
