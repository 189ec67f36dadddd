"""Runs blocks as dataflow: a node fires when its operands are ready, and a value is dropped after
its last use."""

from __future__ import annotations

import heapq
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import numpy as np

from devices.kernel.symbolic import Dim, Sym, substitute
from engine.errors import RunError, ShapeError
from engine.graph.guards import Respecialise
from engine.graph.nodes import Block, Module, Node, Op
from engine.graph.primitives import Check, Expect, Host, ReadSizes
from engine.graph.site import Site
from engine.graph.types import TensorType
from engine.graph.value import Value
from engine.host_functions import find_host_function
from engine.interpreter.primitives import compute


@dataclass
class Frame:
    """The values and sizes in scope. `observe` sees each node's results as they are made."""

    module: Module | None = None
    observe: Callable[[Node, Sequence[Any]], None] | None = None
    values: ChainMap[Value, Any] = field(default_factory=ChainMap)
    sizes: MutableMapping[Sym, int] = field(default_factory=dict)

    def child(self) -> Frame:
        return Frame(self.module, self.observe, self.values.new_child(), dict(self.sizes))

    def get(self, value: Value) -> Any:
        return value.array() if value.known else self.values[value]

    def size(self, dim: Dim) -> int:
        size = substitute(dim, self.sizes)
        assert isinstance(size, int), f"{size} is not bound"
        return size

    def bind(self, value: Value, actual: Any, site: Site) -> None:
        """Gives a value its contents, and new symbols in its type their sizes."""
        self.values[value] = actual
        if not isinstance(value.type, TensorType):
            return
        if not isinstance(actual, np.ndarray):
            raise RunError(f"{site}: expected a tensor, got {type(actual).__name__}")
        for dim, size in zip(value.type.shape, actual.shape):
            if isinstance(dim, Sym) and dim.op == "symbol":
                self.sizes.setdefault(dim, size)
        if actual.dtype != value.dtype or actual.ndim != value.rank or (
            actual.shape != tuple(map(self.size, value.type.shape))
        ):  # fmt: skip
            got = TensorType(actual.dtype, actual.shape)
            raise ShapeError(f"{site}: expected {value.type}, got {got}")

    def fire(self, node: Node) -> None:
        inputs = [self.get(value) for value in node.inputs]
        if node.op.computes:
            results = self.prepare(node)
            shape, dtype = results[0].shape, results[0].dtype
            results[0][...] = compute(node.op, inputs, dtype, shape, self.sizes, node.site)
        else:
            results = invoke(node.op, node, inputs, self)
        for value, actual in zip(node.outputs, results, strict=True):
            self.bind(value, actual, node.site)
        if self.observe:
            self.observe(node, results)

    def prepare(self, node: Node) -> list[Any]:
        try:
            return [np.empty(tuple(map(self.size, v.tensor.shape)), v.dtype) for v in node.outputs]
        except ValueError as error:
            raise RunError(f"{node.site}: its result is too large for any memory") from error


def run_block(block: Block, arguments: Sequence[Any], outer: Frame) -> list[Any]:
    frame = outer.child()
    for param, argument in zip(block.params, arguments, strict=True):
        frame.bind(param, argument, Site(param.name))
    operands = [node.uses() for node in block.nodes]
    uses = Counter([*block.results, *(value for used in operands for value in used)])
    waiting, followers = _dependencies(block, operands)
    ready = [position for position, count in enumerate(waiting) if not count]
    while ready:
        position = heapq.heappop(ready)
        node = block.nodes[position]
        frame.fire(node)
        uses.subtract(operands[position])
        for value in (*operands[position], *node.outputs):
            if not uses[value]:
                frame.values.maps[0].pop(value, None)
        for follower in followers[position]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return [frame.get(value) for value in block.results]


def _dependencies(
    block: Block, operands: list[list[Value]]
) -> tuple[list[int], dict[int, list[int]]]:
    """How many nodes each waits for, and which wait for it.

    A node that checks or binds sizes counts as an operand of every node after it.
    """
    makers = {value: n for n, node in enumerate(block.nodes) for value in node.outputs}
    waiting, followers = [], defaultdict(list)
    guard: list[int] = []
    for position, node in enumerate(block.nodes):
        needed = {*guard, *(makers[value] for value in operands[position] if value in makers)}
        waiting.append(len(needed))
        for maker in needed:
            followers[maker].append(position)
        if not node.op.computes:
            guard = [position]
    return waiting, followers


@singledispatch
def invoke(op: Op, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    """Runs a node that is not a computing primitive. Each kind registers itself."""
    raise TypeError(f"the interpreter cannot run {type(op).__name__}")


@invoke.register
def _check(op: Check, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    if frame.size(op.condition):
        return []
    if op.assumed:
        raise Respecialise(node.site, op.condition, frame.sizes)
    raise ShapeError(node.site.explain(*op.message, sizes=frame.sizes))


@invoke.register
def _expect(op: Expect, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    if inputs[0].shape != op.value.shape or inputs[0].tobytes() != op.value.tobytes():
        raise Respecialise(node.site, None, frame.sizes)
    return []


@invoke.register
def _read_sizes(op: ReadSizes, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    frame.sizes.update(zip(op.symbols, map(int, inputs[0].flat), strict=True))
    return []


@invoke.register
def _host(op: Host, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    function = find_host_function(op.name)
    try:
        results = function(*inputs, **dict(op.attributes))
    except (ValueError, IndexError, KeyError) as error:
        raise RunError(f"{node.site}: {error}") from error
    results = results if isinstance(results, tuple) else (results,)
    return [np.asarray(r) if isinstance(r, np.generic) else r for r in results]
