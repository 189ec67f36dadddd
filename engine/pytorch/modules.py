"""Traces a module for `engine.load`, and leaves it as it was.

A trace stands for the module's next call. It can stand for all later ones only if that call changes
nothing that they depend on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_flatten

from engine.errors import EngineError, InputError, UnsupportedError
from engine.frontends.aten.graph import Node, Number, Tensor, mapped
from engine.frontends.aten.ops.random import KEYED
from engine.frontends.aten.registry import find_operator
from engine.pytorch.snapshot import Change, Snapshot
from engine.pytorch.tensors import host_array
from engine.pytorch.tracing.capture import Capture, Input, Trace, attempts

_MOST_LINES = 6
_ADVICE = 'torch.compile(backend="tensor_engine") can run it'
_BY_VALUES = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_UNTRACEABLE = (NotImplementedError, fake_tensor.UnsupportedOperatorException)
_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")

#: Calls the module with its tensors.
Call = Callable[[Sequence[Any]], Any]


def trace_module(
    module: Any, call: Call, inputs: Sequence[Any], ports: Sequence[Input]
) -> tuple[Capture, Snapshot]:
    """The trace holds for as long as the snapshot is current."""
    failure: Exception
    for fewer in attempts(inputs, ports):
        try:
            return _trace(module, call, inputs, fewer)
        except EngineError:
            raise
        except Exception as error:  # PyTorch's errors share no base class.
            failure = error
            if isinstance(error, _BY_VALUES):
                break
    lines = str(failure).strip().partition("\n\n")[0].splitlines()[:_MOST_LINES]
    cause = f"{type(failure).__name__}: " + "\n".join(lines)
    if isinstance(failure, _BY_VALUES):
        raise UnsupportedError(
            f"the module's Python decides by a tensor's values; {_ADVICE}.\n{cause}"
        ) from failure
    if isinstance(failure, _UNTRACEABLE) or any(word in cause for word in ("Fake", "subclass")):
        raise UnsupportedError(f"the module cannot be traced; {_ADVICE}.\n{cause}") from failure
    raise InputError(f"the module fails on these inputs in PyTorch: {cause}") from failure


def _trace(
    module: Any, call: Call, inputs: Sequence[Any], ports: Sequence[Input]
) -> tuple[Capture, Snapshot]:
    snapshot = Snapshot(module, *(getattr(torch.nn.modules.module, name) for name in _HOOKS))
    installed: dict[CodeType, dict[str, Any]] = {}
    trace = Trace(inputs, ports, on_read=lambda x: snapshot.add_array(partial(host_array, x)))
    try:
        with _zeroing_padding(module), snapshot.following_calls(installed):
            result = trace.run(lambda fakes, _: call(fakes))
        capture, changes = trace.finish(result), snapshot.changes()
        if snapshot.has_drawn():
            raise UnsupportedError(f"the module draws numbers outside PyTorch; {_ADVICE}")
        if changes:
            _require_steady(module, call, trace, result, changes, snapshot)
    finally:
        snapshot.restore()
    for tensor, name in zip(capture.weights, weight_names(module, capture)):
        if tensor in capture.writes:
            raise _changes_itself(module, name)
    for code, namespace in installed.items():
        snapshot.add_code(code, namespace)
    return capture, snapshot


@contextmanager
def _zeroing_padding(module: Any) -> Iterator[None]:
    """In eager mode, `nn.TransformerEncoder` drops the padding that follows each sequence, and
    gives zeros there. It does not when it is traced."""

    def zeroed(layer: Any, args: Any, kwargs: Any, y: Any) -> Any:
        mask = kwargs.get("src_key_padding_mask")
        if mask is None or kwargs.get("src_mask") is not None or layer.training or y.dim() != 3:
            return y
        is_padding = mask != 0
        is_trailing = (is_padding[:, 1:] >= is_padding[:, :-1]).all()
        return y.masked_fill((is_padding & is_trailing)[..., None], 0)

    is_fused = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    with ExitStack() as stack:
        for each in module.modules() if is_fused else ():
            if isinstance(each, torch.nn.TransformerEncoder) and each.use_nested_tensor:
                stack.enter_context(each.layers[-1].register_forward_hook(zeroed, with_kwargs=True))
        yield


def weight_names(module: Any, capture: Capture) -> list[str]:
    held = (*module.named_buffers(), *module.named_parameters())
    names = {id(tensor): name for name, tensor in held}
    return [names.get(id(x), f"constant {n}") for n, x in enumerate(capture.found)]


def _require_steady(
    module: Any, call: Call, trace: Trace, result: Any, changes: Sequence[Change], before: Snapshot
) -> None:
    """A run may fill a cache, or keep a result to be looked at. Then a second run gives the same
    results and the same state, and reads nothing that came of the first one's inputs or draws."""
    between = Snapshot(module)
    for code, namespace in before.codes.items():
        between.add_code(code, namespace)
    first, second = trace.inputs, trace.renew_inputs()
    forms = _Forms(trace, dict(zip(second, first)))
    results = forms.of(result)
    stale = {*first, *(x for node in trace.recorder.nodes if _draws(node) for x in node.outputs)}
    tables = [id(table) for m in module.modules() for table in (m._parameters, m._buffers)]
    for change in changes:
        if id(change.holder) in tables and forms.reads(change.new, stale):
            raise _changes_itself(module, change.name)
    try:
        with _zeroing_padding(module):
            again = trace.run(lambda fakes, _: call(fakes))
        for change in between.changes():
            if forms.of(change.old) != forms.of(change.new):
                raise _changes_itself(module, change.name)
        if forms.of(again) != results or forms.reads(again, stale):
            raise _changes_itself(module, changes[0].name)
    finally:
        between.restore()


class _Forms:
    """Numbers tensors by how they were computed."""

    def __init__(self, trace: Trace, twins: dict[Tensor, Tensor]) -> None:
        self._trace, self._twins = trace, twins
        self._numbers: dict[Tensor | None, int] = {}
        self._known: dict[str, int] = {}
        self._done = 0

    def of(self, tree: Any) -> Any:
        leaves, structure = tree_flatten(tree)
        values = [self._trace.value_of(x) if torch.is_tensor(x) else x for x in leaves]
        nodes = self._trace.recorder.nodes
        for node in nodes[self._done :]:
            text = repr(mapped(self._form, (node.name, node.args, node.kwargs)))
            for n, output in enumerate(node.outputs):
                self._numbers[output] = self._known.setdefault(f"{n} {text}", len(self._known))
        self._done = len(nodes)
        return structure, [*map(self._form, values)]

    def reads(self, tree: Any, sources: set[Any]) -> bool:
        live = {self._trace.value_of(x) for x in tree_flatten(tree)[0] if torch.is_tensor(x)}
        for node in reversed(self._trace.recorder.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(node.tensors())
        return not live.isdisjoint(sources)

    def _form(self, x: Any) -> Any:
        x = x.tensor if isinstance(x, Number) else x
        if isinstance(x, Tensor):
            return "tensor", self._numbers.get(x, id(self._twins.get(x, x)))
        if hasattr(x, "tobytes"):
            return x.tobytes()
        return type(x) if (text := repr(x)) == object.__repr__(x) else text


def _draws(node: Node) -> bool:
    return find_operator(node.name) in KEYED


def _changes_itself(module: Any, name: Any) -> UnsupportedError:
    learns = any(m.training and getattr(m, "track_running_stats", False) for m in module.modules())
    advice = "it is in training mode: call .eval() on it" if learns else _ADVICE
    return UnsupportedError(f"the module writes to its own {name!r} as it runs; {advice}")
