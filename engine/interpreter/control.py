"""What the control forms and the operations on values other than tensors mean."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from engine.errors import RunError
from engine.graph import control
from engine.graph.nodes import Block, Function, Node, Op
from engine.graph.types import ObjectType, SequenceType
from engine.interpreter.dataflow import Frame, invoke, run_block
from engine.values import Closure, Tagged, has_kind, wrong_kind


@dataclass(frozen=True)
class _TailCall(Op):
    effect: ClassVar[bool] = True
    function: str | None


class _Leave(Exception):
    """Unwinds to the caller, which makes this call in the place of the last."""

    def __init__(self, function: str | None, node: Node, inputs: list[Any]) -> None:
        self.call = function, node, inputs


_bodies: WeakKeyDictionary[Function, Block] = WeakKeyDictionary()


def _with_tail_calls(block: Block) -> Block:
    if not block.nodes or block.nodes[-1].outputs != block.results:
        return block
    last = block.nodes[-1]
    if isinstance(last.op, control.Call):
        last = replace(last, op=_TailCall(last.op.function))
    elif isinstance(last.op, control.If | control.Switch):
        last = replace(last, blocks=tuple(map(_with_tail_calls, last.blocks)))
    return replace(block, nodes=(*block.nodes[:-1], last))


def _expect(key: str, value: Any, node: Node) -> Any:
    if not has_kind(value, key):
        raise RunError(f"{node.site}: {wrong_kind(key, value)}")
    return value


@invoke.register
def _if(op: control.If, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    return run_block(node.blocks[0 if inputs[0] else 1], [], frame)


@invoke.register
def _switch(op: control.Switch, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    index, count = int(inputs[0]), len(node.blocks)
    if not -count <= index < count:
        raise RunError(f"{node.site}: there is no case {index} among {count}")
    return run_block(node.blocks[index], [], frame)


@invoke.register
def _loop(op: control.Loop, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    go, *carried = inputs
    while go:
        go, *carried = run_block(node.blocks[0], carried, frame)
    return carried


@invoke.register
def _fail(op: control.Fail, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    raise RunError(op.message)


@invoke.register
def _cast(op: control.Cast, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    for value, output in zip(inputs, node.outputs):
        if isinstance(output.type, SequenceType | ObjectType):
            _expect(getattr(output.type, "key", "sequence"), value, node)
    return inputs


@invoke.register
def _tail_call(op: _TailCall, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    raise _Leave(op.function, node, inputs)


@invoke.register
def _call(op: control.Call, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    call = op.function, node, inputs
    while True:
        try:
            results = _enter(*call, frame)
        except _Leave as leave:
            call = leave.call
        except RecursionError:
            raise RunError(f"{node.site}: calls nest too deep for the interpreter") from None
        else:
            if len(results) != len(node.outputs):
                counts = f"{len(node.outputs)} results, got {len(results)}"
                raise RunError(f"{node.site}: expected {counts}")
            return results


def _enter(name: str | None, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    if name is None:
        callee, *inputs = inputs
        if not isinstance(_expect("closure", callee, node), Closure):
            results = callee(*inputs)
            results = results if isinstance(results, tuple) else (results,)
            return [np.asarray(r) if isinstance(r, np.generic) else r for r in results]
        name, inputs = callee.function, [*callee.arguments, *inputs]
    functions = frame.module.functions if frame.module else ()
    function = next((function for function in functions if function.name == name), None)
    if function is None or len(function.body.params) != len(inputs):
        raise RunError(f"{node.site}: there is no function {name!r} of {len(inputs)} arguments")
    if function not in _bodies:
        _bodies[function] = _with_tail_calls(function.body)
    if frame.observe:
        frame.observe(replace(node, outputs=()), ())  # so that endless calls can be stopped
    return run_block(_bodies[function], inputs, Frame(frame.module, frame.observe))


@invoke.register
def _closure(op: control.MakeClosure, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    if op.function is not None:
        return [Closure(op.function, tuple(inputs))]
    closure, *more = inputs
    if not isinstance(closure, Closure):
        raise RunError(f"{node.site}: {wrong_kind('closure', closure)}")
    return [Closure(closure.function, (*closure.arguments, *more))]


@invoke.register
def _tuple(op: control.MakeTuple, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    return [Tagged(op.tag, tuple(inputs))]


@invoke.register
def _field(op: control.GetField, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    fields = _expect("tuple", inputs[0], node).fields
    if not 0 <= op.index < len(fields):
        raise RunError(f"{node.site}: a tuple of {len(fields)} has no field {op.index}")
    return [fields[op.index]]


@invoke.register
def _tag(op: control.GetTag, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    return [np.array(_expect("tuple", inputs[0], node).tag, np.int64)]


@invoke.register
def _builtin(op: control.Builtin, node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    def place(items: list[Any], position: Any, spare: int = 0) -> int:
        n, count = int(position), len(items)
        if not -count <= n < count + spare:
            raise RunError(f"{node.site}: position {n} is out of range for a sequence of {count}")
        return n + count if n < 0 else n

    match op.name, inputs:
        case "sequence", tensors:
            return [list(tensors)]
        case "insert", [items, tensor, *given]:
            n = place(items, given[0], spare=1) if given else len(items)
            return [[*items[:n], tensor, *items[n:]]]
        case "erase", [items, position]:
            n = place(items, position)
            return [items[:n] + items[n + 1 :]]
        case "at", [items, position]:
            return [items[place(items, position)]]
        case "rank", [items, position]:
            return [np.array(items[place(items, position)].ndim, np.int64)]
        case "length", [items]:
            return [np.array(len(items), np.int64)]
        case "has_value", [optional]:
            return [np.array(optional is not None)]
        case "nothing", []:
            return [None]
    raise TypeError(f"there is no builtin {op.name!r} of {len(inputs)} inputs")
