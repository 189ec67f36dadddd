"""Gives the interpreter the VM's `invoke` interface, for `executor="interpreter"`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devices.device import Poll
from engine.errors import ConfigError, InputError
from engine.graph.nodes import Module
from engine.interpreter.dataflow import Frame, run_block


class Interpreter:
    """`fetch` brings a value to host memory."""

    def __init__(self, module: Module, fetch: Callable[[Any], Any]) -> None:
        self._module, self._fetch = module, fetch

    def invoke(
        self,
        name: str,
        arguments: Sequence[Any],
        *,
        outputs: Sequence[Any] | None = None,
        poll: Poll | None = None,
        hooks: object = None,
        to_host: bool = True,
        kept: int = 0,
    ) -> list[Any]:
        if hooks is not None:
            raise ConfigError('hooks need executor="vm"')
        function = self._module[name]
        frame = Frame(self._module, poll and (lambda node, results: poll()))
        results = run_block(function.body, list(map(self._fetch, arguments)), frame)
        buffers = outputs or [None] * len(results)
        return list(map(_deliver, function.result_names, results, buffers))


def _deliver(name: str, result: Any, buffer: Any) -> Any:
    """A result may be an input or a constant, so the caller gets a copy."""
    if buffer is None:
        if isinstance(result, list):
            return [_deliver(name, item, None) for item in result]
        return copy.copy(result) if isinstance(result, np.ndarray | dict) else result
    if not isinstance(result, np.ndarray) or not isinstance(buffer, np.ndarray):
        raise InputError(f"output {name!r}: the interpreter writes only tensors, to NumPy arrays")
    if (buffer.dtype, buffer.shape) != (result.dtype, result.shape):
        expected, got = (f"{x.dtype}{list(x.shape)}" for x in (result, buffer))
        raise InputError(f"output {name!r}: expected a buffer of {expected}, got {got}")
    buffer[...] = result
    return buffer
