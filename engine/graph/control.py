"""Control flow, and the operations on sequences, optionals, tuples and closures."""

from dataclasses import dataclass
from typing import ClassVar

from engine.graph.nodes import Node, Op
from engine.graph.primitives import Expect, Host, ReadSizes
from engine.graph.types import SequenceType
from engine.graph.value import Value


@dataclass(frozen=True)
class EmptySequenceType(SequenceType):
    """A sequence that is known to be empty, and so fits elements of any shape."""


@dataclass(frozen=True)
class If(Op):
    """Runs its first block if the bool scalar is true, and else its second."""


@dataclass(frozen=True)
class Switch(Op):
    """Runs the block that the integer scalar picks; a negative one counts from the end."""


@dataclass(frozen=True)
class Loop(Op):
    """Takes a bool scalar and the carried values, and repeats its block while the bool is true.

    The block takes the carried values, and gives the next bool and the next carried values.
    """


@dataclass(frozen=True)
class Fail(Op):
    """Stops the run with a RunError. It has outputs only so that its block has results."""

    effect: ClassVar[bool] = True
    message: str


@dataclass(frozen=True)
class Cast(Op):
    """Its inputs, as the types of its outputs, which are checked."""


@dataclass(frozen=True)
class Call(Op):
    """Calls a function of the module, or with no name the closure that is its first input."""

    effect: ClassVar[bool] = True
    function: str | None


@dataclass(frozen=True)
class MakeClosure(Op):
    """Gives leading arguments to a function, or with no name to the closure that comes first."""

    function: str | None


@dataclass(frozen=True)
class MakeTuple(Op):
    tag: int


@dataclass(frozen=True)
class GetField(Op):
    index: int


@dataclass(frozen=True)
class GetTag(Op):
    """A tagged tuple's tag, as an int64 scalar."""


@dataclass(frozen=True)
class Builtin(Op):
    """An operation on a sequence or an optional, which leaves their tensors where they are.

    | name | inputs | result |
    |---|---|---|
    | sequence | tensors | a sequence of them |
    | insert | sequence, tensor, position | a longer sequence; the default position is the end |
    | erase | sequence, position | a shorter sequence |
    | at | sequence, position | a tensor |
    | rank | sequence, position | that tensor's rank, as an int64 scalar |
    | length | sequence | an int64 scalar |
    | nothing | | the empty optional |
    | has_value | optional | a bool scalar |
    """

    name: str


_POSITIONS = {"insert": 2, "erase": 1, "at": 1, "rank": 1}


def read_on_host(node: Node) -> tuple[tuple[Value, ...], str]:
    """The inputs whose contents the host must have to run a node, and what it needs them as."""
    match node.op:
        case If() | Switch() | Loop():
            return node.inputs[:1], "a condition"
        case ReadSizes() | Expect():
            return node.inputs, "sizes"
        case Host():
            return node.inputs, "an input of a host function"
        case Builtin(name) if name in _POSITIONS:
            return node.inputs[_POSITIONS[name] :], "a position in a sequence"
    return (), ""


def gives_host_tensors(op: Op) -> bool:
    """Whether the results of an operation that is no kernel are made in host memory."""
    if isinstance(op, Builtin):
        return op.name in ("length", "rank", "has_value")
    return isinstance(op, Host | GetTag)
