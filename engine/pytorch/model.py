"""What `engine.load` makes of a PyTorch module or an ExportedProgram."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import (
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)

from devices.device import Poll, Progress
from devices.system.locks import COMPILE_LOCK
from engine import _restore
from engine.config import Config, resolve
from engine.errors import ConfigError, InputError
from engine.files.mapped import PathLike
from engine.graph.inputs import prepare
from engine.pytorch.programs import Export, Programs, named_leaves
from engine.pytorch.tensors import as_tensor, on_device_of, refuse_gradients
from engine.pytorch.watching import Slots, Watch
from engine.runtime.compilation import pickling
from engine.runtime.model import Model

_MOST_FORMS = 16
_FIXED = (bool, int, float, str, type(None))


class TorchModel(Model):
    """It follows the module: other weights, arguments or ranges of sizes get a model of their own.

    In all but its calls, it is the model that served the last call.
    """

    def __init__(
        self,
        origin: Any,
        example: Any,
        config: PathLike | Config | None,
        settings: Mapping[str, Any],
        progress: Progress | None,
    ) -> None:
        self._origin, self._progress = origin, progress
        is_program = isinstance(origin, torch.export.ExportedProgram)
        self._module = origin.module() if is_program else origin
        if isinstance(origin, torch.jit.ScriptModule):
            raise ConfigError("TorchScript cannot be exported; give the module that it was made of")
        own = origin.example_inputs if is_program else None
        args, kwargs = self._example = own if own and example is None else _arguments(example)
        self._forward = inspect.signature(self._module.forward)
        #: The example's structure and leaves. A call by name replaces the tensors among them.
        self._leaves, self._structure = self._flattened(args, kwargs)
        self._chosen = on_device_of(self._leaves, resolve(config, **settings))
        self._start()
        self._latest = self._export_for(self._leaves, self._structure)[0].model
        signature = self._latest.signature()
        # Whether other sizes will do is for the module to say.
        ports = (replace(p, shape=p.shape and (None,) * len(p.shape)) for p in signature.inputs)
        self._open_ports = replace(signature, inputs=tuple(ports))
        self._port_names = {port.name for port in signature.inputs}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_latest"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """With the module's own arguments, it returns what the module does.

        With inputs by name alone, it returns the outputs by name, as any model does.
        """
        timeout = None if "timeout" in self._forward.parameters else kwargs.pop("timeout", None)
        feed = args[0] if len(args) == 1 else None
        if isinstance(feed, Mapping) and feed.keys() <= self._port_names:
            args, kwargs = (), {**feed, **kwargs}
        if not args and kwargs.keys() == self._port_names:
            leaves, structure = self._fed(kwargs), self._structure
        else:
            leaves, structure = self._flattened(args, kwargs)
        export, inputs = self._export_for(leaves, structure)
        outputs = export.model.run(export.feed(inputs), timeout)
        result = export.rebuilt(inputs, outputs)
        has_tensors = any(map(torch.is_tensor, tree_leaves(kwargs)))
        if args or (has_tensors and isinstance(result, Mapping)):
            return result
        named = zip(export.model._output_names, outputs)
        return {name: as_tensor(value) if has_tensors else value for name, value in named}

    def run(
        self,
        feed: Mapping[str, Any],
        timeout: float | None = None,
        *,
        poll: Poll | None = None,
        to_host: bool | None = None,
    ) -> list[Any]:
        export, inputs = self._export_for(self._fed(feed), self._structure)
        return _like(
            feed, export.model.run(export.feed(inputs), timeout, poll=poll, to_host=to_host)
        )

    def invoke(self, function: str, feed: Mapping[str, Any], **options: Any) -> list[Any]:
        export, inputs = self._export_for(self._fed(feed), self._structure)
        return _like(feed, export.model.invoke(function, export.feed(inputs), **options))

    def __reduce__(self) -> tuple[Any, ...]:
        data = self._origin, self._example, pickling.of_config(self._chosen)
        return _restore, ("pytorch.TorchModel", *data)

    @classmethod
    def _unpickle(cls, *data: Any) -> "TorchModel":
        origin, example, settings = data
        return cls(origin, _Split(example), Config(**settings), {}, None)

    def _start(self) -> None:
        self._slots = Slots(self._module)
        self._programs: dict[Any, Programs] = {}
        self._watch = Watch(self._slots.tensors())

    def _flattened(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
        try:
            arguments = self._forward.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"the module's forward{self._forward}: {error}") from None
        leaves, structure = tree_flatten(dict(arguments))
        return [_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves], structure

    def _fed(self, feed: Mapping[str, Any]) -> list[Any]:
        is_ready = isinstance(feed, Mapping) and feed.keys() == self._port_names
        if not is_ready or not all(map(torch.is_tensor, feed.values())):
            feed = {name: _tensor(x) for name, x in prepare(self._open_ports, feed).items()}
        given = (feed[port.name] for port in self._open_ports.inputs)
        return [next(given) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]

    def _export_for(self, leaves: list[Any], structure: Any) -> tuple[Export, list[Any]]:
        refuse_gradients(leaves)
        for leaf in leaves:
            if not isinstance(leaf, (torch.Tensor, *_FIXED)):
                kinds = "tensors, numbers and text, in tuples, lists or dicts"
                raise InputError(
                    f"a module's arguments must be {kinds}, not a {type(leaf).__name__}"
                )
        if self._slots.has_other_parts() or self._watch.has_changed(self._slots.tensors()):
            with COMPILE_LOCK:
                self._start()
        form = structure, *[(x.dtype, x.dim()) if torch.is_tensor(x) else repr(x) for x in leaves]
        if (programs := self._programs.get(form)) is None:
            programs = self._new_programs(leaves, structure)
            self._programs = dict([*self._programs.items(), (form, programs)][-_MOST_FORMS:])
        inputs = list(filter(torch.is_tensor, leaves))
        export = programs.export_for(inputs)
        self._latest = export.model
        return export, inputs

    def _new_programs(self, leaves: list[Any], structure: Any) -> Programs:
        arguments = tree_unflatten(leaves, structure)
        kinds = {p.name: p.kind for p in self._forward.parameters.values()}
        names = [
            name
            for key, value in arguments.items()
            for name, leaf in named_leaves(value, key * (kinds[key] != Parameter.VAR_KEYWORD))
            if torch.is_tensor(leaf)
        ]
        open_axes = [range(x.dim()) for x in leaves if torch.is_tensor(x)]
        fixed = [... if torch.is_tensor(leaf) else leaf for leaf in leaves]
        call = partial(_call, self._forward, len(self._example[0]), structure, fixed)
        return Programs(self._module, call, names, open_axes, self._chosen, self._progress)


class _Split(tuple[Any, ...]):
    """Positional arguments and keywords, as a pair."""


def _arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, _Split):
        return example[0], example[1]
    if example is None:
        raise ConfigError("a PyTorch module needs example_inputs=, a tuple or a dict of arguments")
    if isinstance(example, Mapping):
        args, kwargs = (), dict(example)
    else:
        args, kwargs = tuple(example) if isinstance(example, tuple | list) else (example,), {}
    return tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, (args, kwargs))  # type: ignore[no-any-return]


def _call(
    forward: inspect.Signature,
    positional: int,
    structure: Any,
    fixed: list[Any],
    module: Any,
    tensors: Sequence[Any],
) -> Any:
    """It passes by keyword what the example did, as an ExportedProgram insists."""
    given = iter(tensors)
    arguments = tree_unflatten([next(given) if x is ... else x for x in fixed], structure)
    bound = inspect.BoundArguments(forward, arguments)
    either = [p.name for p in forward.parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
    if len(either) < len(bound.args):
        return module(*bound.args, **bound.kwargs)
    named = dict(zip(either[positional:], bound.args[positional:]))
    return module(*bound.args[:positional], **named, **bound.kwargs)


def _tensor(value: Any) -> Any:
    is_usable = not isinstance(value, np.ndarray) or value.flags.carray
    return as_tensor(value if is_usable else np.array(value, order="C"))


def _like(feed: Mapping[str, Any], outputs: list[Any]) -> list[Any]:
    return list(map(as_tensor, outputs)) if any(map(torch.is_tensor, feed.values())) else outputs
