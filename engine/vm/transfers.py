"""Copies tensors between the devices of one machine, and waits for those devices."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from devices.device import Context, KernelFault
from devices.kernel.dtypes import on_host_only
from devices.tensor import AnyTensor, Tensor
from engine.errors import InputError
from engine.values import TENSORS, map_tensors


class DataTransfer:
    def __init__(self, contexts: Sequence[Context], host: int) -> None:
        self.contexts, self.host = tuple(contexts), host
        self._by_name = {context.device.name: context for context in reversed(contexts)}
        self.asynchronous = [context for context in contexts if context.asynchronous]

    def owner(self, tensor: AnyTensor) -> Context:
        if not isinstance(tensor, Tensor):
            return self.contexts[self.host]
        if tensor.device not in self._by_name:
            used = ", ".join(self._by_name)
            raise InputError(f"a tensor is on {tensor.device}, and the model runs on {used}")
        return self._by_name[tensor.device]

    def is_on(self, tensor: AnyTensor, device: int) -> bool:
        if isinstance(tensor, Tensor):
            return tensor.device == self.contexts[device].device.name
        return device == self.host

    def move(self, value: Any, device: int) -> Any:
        """The value with its tensors dense and on a device, copying only those that are not."""
        if not isinstance(value, TENSORS):
            return map_tensors(value, lambda tensor: self.move(tensor, device))
        context = self.contexts[device]
        if isinstance(value, Tensor):
            source = self._by_name.get(value.device, context)
            if device != self.host and type(source) is type(context):
                return context.receive(value)
            # Unlike `to_host` this reports a fault, so the host never acts on what one left.
            (value,) = self.owner(value).finish([value])
        value = np.asarray(value, order="C")
        return value if device == self.host or on_host_only(value.dtype) else context.receive(value)

    def copy(self, tensor: AnyTensor) -> AnyTensor:
        """A tensor with the same contents, on the same device, in memory of its own."""
        if isinstance(tensor, np.ndarray) and on_host_only(tensor.dtype):
            return tensor.copy()
        context = self.owner(tensor)
        duplicate = context.empty(tensor.dtype, tensor.shape)
        context.copy_into(duplicate, tensor)
        return duplicate

    def finish(self, results: list[Any], fetched: int = 0) -> None:
        """Waits for every device, and brings the first `fetched` results over in the same wait."""
        remote = [n for n in range(fetched) if isinstance(results[n], Tensor)]
        owners = [self.owner(results[n]) for n in remote]
        for context in self.contexts:
            places = [n for n, owner in zip(remote, owners) if owner is context]
            if places or context.asynchronous:
                for n, array in zip(places, context.finish([results[n] for n in places])):
                    results[n] = array

    def abandon(self) -> None:
        """After an error: waits for the run's work, so that the next run meets no fault of it."""
        for context in self.asynchronous:
            with suppress(KernelFault):
                context.finish()
