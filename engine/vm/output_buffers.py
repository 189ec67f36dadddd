"""Output buffers that the caller supplies."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from devices.tensor import AnyTensor, Tensor
from engine.errors import InputError
from engine.graph.types import TensorType
from engine.values import TENSORS, type_key
from engine.vm.code import FunctionCode
from engine.vm.transfers import DataTransfer


def writable_directly(
    function: FunctionCode, buffers: Sequence[Any], arguments: Sequence[Any]
) -> list[Any]:
    """Checks the buffers, and returns those that kernels may write to while the run goes on."""
    names = function.result_names
    if len(buffers) != len(names):
        raise InputError(f"there are {len(names)} outputs, and {len(buffers)} buffers for them")
    given = [(name, buffer) for name, buffer in zip(names, buffers) if buffer is not None]
    for name, buffer in given:
        if not isinstance(buffer, TENSORS):
            raise InputError(f"the buffer for {name!r} is a {type_key(buffer)}, not a tensor")
        if isinstance(buffer, np.ndarray) and not buffer.flags.carray:
            raise InputError(f"the buffer for {name!r} must be writable, aligned and contiguous")
    for (name, buffer), (other_name, other) in combinations(given, 2):
        if _overlap(buffer, other):
            raise InputError(f"the buffers for {name!r} and {other_name!r} overlap")

    def is_apart(buffer: Any) -> bool:
        return all(isinstance(x, TENSORS) and not _overlap(buffer, x) for x in arguments)

    return [buffer if buffer is not None and is_apart(buffer) else None for buffer in buffers]


def check_buffer(name: str, buffer: AnyTensor, wanted: TensorType) -> None:
    if buffer.dtype != wanted.dtype or buffer.shape != wanted.shape:
        got = TensorType(buffer.dtype, buffer.shape)
        raise InputError(f"the output {name!r} is {wanted}, and its buffer is {got}")


def fill(
    function: FunctionCode, buffers: Sequence[Any], results: list[Any], transfer: DataTransfer
) -> None:
    """Copies into its buffer each result that was not written there, once all are known to fit."""
    unwritten = [
        n for n, buffer in enumerate(buffers) if buffer is not None and buffer is not results[n]
    ]
    for n in unwritten:
        name, result = function.result_names[n], results[n]
        if not isinstance(result, TENSORS):
            raise InputError(f"the output {name!r} is a {type_key(result)}, and takes no buffer")
        check_buffer(name, buffers[n], TensorType(result.dtype, result.shape))
    for n in unwritten:
        context = transfer.owner(buffers[n])
        context.copy_into(buffers[n], transfer.move(results[n], transfer.contexts.index(context)))
        results[n] = buffers[n]


def _overlap(a: AnyTensor, b: AnyTensor) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        meet = a.address < b.address + b.nbytes and b.address < a.address + a.nbytes
        return a.device == b.device and meet
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
