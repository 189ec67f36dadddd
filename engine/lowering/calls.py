"""Finds the calls whose arguments or results need no check at run time."""

from collections.abc import Sequence

from engine.graph.control import Call
from engine.graph.nodes import Block, Module, Node
from engine.graph.types import ObjectType, TensorType, Type
from engine.passes.place import Placement

#: Every instruction that looks into such a value checks its kind anyway.
CHECKED_ON_USE: tuple[Type, ...] = (ObjectType(), ObjectType("tuple"), ObjectType("closure"))


class Calls:
    def __init__(self, module: Module, placement: Placement) -> None:
        self._bodies = {function.name: function.body for function in module.functions}
        self._devices = placement.params
        callees = {name: _callees(body) for name, body in self._bodies.items()}
        self.exist = any(callees.values())
        # A tail call leaves no frame to check what a closure returns, so the caller's caller must.
        self._doubtful: set[str | None] = {None}
        while more := {n for n in callees if callees[n] & self._doubtful} - self._doubtful:
            self._doubtful |= more

    def is_trusted(self, callee: str | None) -> bool:
        """Whether its results are sure to have the types that it declares."""
        return callee not in self._doubtful

    def arguments_fit(self, call: Node, locations: Sequence[int | None]) -> bool:
        """Whether the callee could neither refuse its arguments, move them nor learn a size."""
        assert isinstance(call.op, Call)
        if (name := call.op.function) is None:
            return False
        return all(
            param.type in CHECKED_ON_USE
            or (given.type == param.type and _is_fixed(param.type) and location == device)
            for given, param, location, device in zip(
                call.inputs, self._bodies[name].params, locations, self._devices[name], strict=True
            )
        )


def _callees(body: Block) -> set[str | None]:
    return {node.op.function for node in body.walk() if isinstance(node.op, Call)}


def _is_fixed(declared: Type) -> bool:
    return isinstance(declared, TensorType) and all(type(size) is int for size in declared.shape)
