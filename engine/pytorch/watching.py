"""Tells at each call, in microseconds, whether weights are still those that were compiled."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from devices.kernel.dtypes import Array
from engine.files.arrays import bytes_of
from engine.pytorch.tensors import as_array

#: A tensor of up to this many elements is compared whole, and a larger one at a few places.
_WHOLE, _PLACES = 1024, 16
_version = attrgetter("_version")
_address, _is_untouched = torch.Tensor.const_data_ptr, torch._C._is_cow_tensor


class Watch:
    """A tensor's version misses writes through `.data`, so there are two more signs.

    Its storage is marked copy-on-write, and PyTorch takes the mark off before anything may write.
    Memory that PyTorch does not own cannot be marked, and can be written through NumPy anyway, so
    some elements are compared too.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._sums = list(map(_checksum, tensors))
        self._arm(tensors)

    def has_changed(self, tensors: Sequence[Any]) -> bool:
        """`tensors` are those that stand now where the first ones stood."""
        if (
            list(map(_address, tensors)) == self._addresses
            and [_version(tensors[n]) for n in self._versioned] == self._versions
            and all([_is_untouched(tensors[n]) for n in self._marked])  # noqa: C419
            and self._sample() == self._sampled
        ):
            return False
        if list(map(_checksum, tensors)) != self._sums:
            return True
        self._arm(tensors)
        return False

    def _arm(self, tensors: Sequence[Any]) -> None:
        self._probes = [_probe(tensor) for tensor in tensors if tensor.is_cpu]
        self._sampled = self._sample()
        for tensor in tensors:
            with suppress(RuntimeError):
                torch._lazy_clone(tensor.detach())
        self._marked = [n for n, tensor in enumerate(tensors) if _is_untouched(tensor)]
        self._versioned = [n for n, tensor in enumerate(tensors) if not tensor.is_inference()]
        self._versions = [_version(tensors[n]) for n in self._versioned]
        self._addresses = list(map(_address, tensors))

    def _sample(self) -> bytes:
        return b"".join(map(np.ndarray.tobytes, self._probes))


class Slots:
    """Where a module holds its tensors and its submodules."""

    def __init__(self, module: Any) -> None:
        self._modules = modules = list(module.modules())
        self._tables = [table for m in modules for table in (m._parameters, m._buffers) if table]
        self._children = [m._modules for m in modules if m._modules]
        self._loose = [
            (m, name) for m in modules for name, x in vars(m).items() if torch.is_tensor(x)
        ]
        self._first = self._parts()

    def tensors(self) -> list[Any]:
        held = [x for table in self._tables for x in table.values() if x is not None]
        return held + [x for place in self._loose if torch.is_tensor(x := getattr(*place, None))]

    def has_other_parts(self) -> bool:
        return self._parts() != self._first

    def _parts(self) -> tuple[list[Any], list[bool]]:
        children = [child for table in self._children for child in table.values()]
        return children, [module.training for module in self._modules]


def _checksum(tensor: Any) -> tuple[Any, ...]:
    data = bytes_of(as_array(tensor.detach().cpu()))
    return tensor.dtype, tensor.shape, sha256(data.data).digest()


def _probe(tensor: Any) -> Array:
    array: Array = as_array(tensor)
    if array.size <= _WHOLE:
        return array
    step = round(_PLACES ** (1 / array.ndim))
    return array[
        tuple(slice(size // step // 2, None, max(size // step, 1)) for size in array.shape)
    ]
