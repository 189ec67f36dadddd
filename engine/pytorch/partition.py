"""Divides a graph between the engine and PyTorch."""

from collections.abc import Collection, Sequence

from engine.frontends.aten.graph import Graph, Node, Tensor


def partition(
    graph: Graph, nodes: Sequence[Node], left: Collection[Node]
) -> list[Node | list[Node]]:
    """The steps in order: each a node that is `left` to PyTorch, or some for the engine.

    Stages take turns, and the engine has the even ones. PyTorch's nodes come as early as they can,
    in their own order. The engine's come as late, so that what feeds a node can fuse with it.
    """
    stages: dict[Node, int] = {}
    ready: dict[Tensor | None, int] = {}
    last = 0
    for node in nodes:
        stage = max((ready.get(tensor, 0) for tensor in graph.uses(node)), default=0)
        if node in left:
            stages[node] = last = max(stage | 1, last)
        else:
            stages[node] = stage + stage % 2
        ready |= dict.fromkeys(node.outputs, stages[node])
    due: dict[Tensor | None, int] = {}
    for node in reversed(nodes):
        wanted = [due[tensor] & ~1 for tensor in node.outputs if tensor in due]
        if node not in left and wanted:
            stages[node] = min(wanted)
        for tensor in graph.uses(node):
            due[tensor] = min(due.get(tensor, stages[node]), stages[node])
    steps: list[Node | list[Node]] = []
    for stage in sorted(set(stages.values())):
        own = [node for node in nodes if stages[node] == stage]
        steps += own if stage % 2 else [own]
    return steps
