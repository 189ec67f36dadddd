"""Runs a module once in eager mode, to learn whether an earlier export still describes it.

That run's results are thrown away. What counts is the operators that it dispatched, with their
wiring and constants, and the Python that called them.
"""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from engine.errors import UnsupportedError
from engine.files.arrays import bytes_of
from engine.pytorch.tensors import as_array

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.Size)
_LIBRARIES = tuple(str(Path(str(m.__file__)).parent) for m in (torch, sys.modules["engine"]))


class Rehearsal(TorchDispatchMode):  # type: ignore[misc]
    """`digest` covers all but the values of the weights and of the inputs."""

    supports_higher_order_operators = True

    def __init__(self, module: Any, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._hash = hashlib.sha256()
        self._numbers, self._count = WeakIdKeyDictionary(), 0
        self._codes: set[CodeType] = set()
        state = [*module.named_parameters(), *module.named_buffers()]
        self._state = {torch._C._storage_id(tensor): name for name, tensor in state}
        self._inputs = {
            torch._C._storage_id(x): n for n, x in enumerate(inputs) if torch.is_tensor(x)
        }
        #: The positions of the inputs that the module writes to.
        self.written: set[int] = set()
        for name, each in module.named_modules():
            _refuse_training(name, each)
            if not isinstance(each, torch.fx.GraphModule):  # Its attributes count what was traced.
                self._note(name, type(each).__qualname__, _plain(vars(each).items()))
        for name, tensor in state:
            self._note(name, self._number(tensor))
        self._note([self._number(x) if torch.is_tensor(x) else x for x in inputs])
        profiler = sys.getprofile()
        sys.setprofile(self._on_call)
        try:
            with torch.no_grad(), torch.random.fork_rng([]), self:
                self.result = module(*inputs)
        finally:
            sys.setprofile(profiler)
        self._note([self._seen(x) for x in tree_leaves(self.result)])
        self.digest = self._hash.hexdigest()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for n, formal in enumerate(getattr(getattr(operator, "_schema", None), "arguments", ())):
            if formal.alias_info is not None and formal.alias_info.is_write:
                for tensor in tree_leaves(args[n] if n < len(args) else kwargs.get(formal.name)):
                    self._on_write(tensor)
        self._note(str(operator), tree_map(self._seen, (args, kwargs)))
        result = operator(*args, **kwargs)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self._number(tensor)
        return result

    def _on_write(self, tensor: Any) -> None:
        storage = torch._C._storage_id(tensor) if torch.is_tensor(tensor) else None
        if storage in self._state:
            name = self._state[storage].removeprefix("module.")
            raise UnsupportedError(
                f"the module writes to its own {name!r} as it runs; make it an input and an output"
            )
        if storage in self._inputs:
            self.written.add(self._inputs[storage])

    def _on_call(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event == "call" and code not in self._codes:
            self._codes.add(code)
            # The standard library's caches make what it calls differ from run to run.
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            is_theirs = package in sys.stdlib_module_names or package in ("numpy", "sympy")
            if not is_theirs and not code.co_filename.startswith(_LIBRARIES):
                names = {name: frame.f_globals.get(name) for name in code.co_names}
                names |= {name: frame.f_locals.get(name) for name in code.co_freevars}
                self._note(_text(code), _plain(names.items()))

    def _number(self, tensor: Any) -> tuple[Any, ...]:
        self._numbers[tensor] = self._count = self._count + 1
        return self._count, tensor.dtype, tensor.dim()

    def _seen(self, value: Any) -> Any:
        """A tensor that comes from nowhere is a constant of the graph, so its bytes count."""
        if not torch.is_tensor(value):
            return type(value).__name__ if callable(value) else value
        if value not in self._numbers:
            self._number(value)
            self._hash.update(bytes_of(as_array(value.detach().cpu())).data)
        return self._numbers[value], value.dtype, tuple(value.shape)

    def _note(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode())


def _refuse_training(name: str, module: Any) -> None:
    kinds = torch.nn.modules
    drops = isinstance(module, kinds.dropout._DropoutNd) and module.p > 0
    learns = isinstance(module, kinds.batchnorm._NormBase) and module.track_running_stats
    if module.training and (drops or learns):
        part = name.removeprefix("module").lstrip(".") or "the module"
        raise UnsupportedError(
            f"{part} ({type(module).__name__}) is in training mode; call .eval() on the module"
        )


def _plain(items: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    def is_plain(value: Any) -> bool:
        is_nested = type(value) in (tuple, list)
        return all(map(is_plain, value)) if is_nested else isinstance(value, _PLAIN)

    return [(name, value) for name, value in items if is_plain(value)]


def _text(code: CodeType) -> tuple[Any, ...]:
    """Without its place in its file. A set's order differs between processes."""
    constants = [
        _text(c) if isinstance(c, CodeType) else sorted(map(repr, c)) if type(c) is frozenset else c
        for c in code.co_consts
    ]
    return code.co_code, code.co_names, constants
