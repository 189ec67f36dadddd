"""Passes tensors to and from CuPy and PyTorch, which must see the GPU too."""

import numpy as np

from devices import get_device
from devices.cuda.context import CudaDevice
from devices.cuda.memory.tensor import CudaTensor, upload
from devices.kernel.dtypes import Array
from devices.registry import adopt

_NUMBERS = np.arange(64, dtype=np.float32)


def on_gpu(array: Array) -> CudaTensor:
    device = get_device("cuda:0")
    assert isinstance(device, CudaDevice)
    return upload(device.queue, array)


def with_cupy() -> None:
    import cupy

    ours, theirs = on_gpu(_NUMBERS), cupy.asarray(_NUMBERS) + 1
    for view in (cupy.from_dlpack(ours), cupy.asarray(ours)):
        assert view.data.ptr == ours.address
        np.testing.assert_array_equal(view.get(), _NUMBERS)
    adopted = adopt(theirs)
    assert isinstance(adopted, CudaTensor) and adopted.address == theirs.data.ptr
    np.testing.assert_array_equal(adopted.numpy(), _NUMBERS + 1)
    print("  ok")


def with_pytorch() -> None:
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        ours = on_gpu(_NUMBERS)
        view = torch.from_dlpack(ours)
        assert view.data_ptr() == ours.address
        adopted, strided = adopt(view + 1), adopt(view[::3], may_copy=True)
    assert isinstance(adopted, CudaTensor) and isinstance(strided, CudaTensor)
    np.testing.assert_array_equal(strided.numpy(), _NUMBERS[::3])
    np.testing.assert_array_equal(adopted.numpy(), _NUMBERS + 1)
    print("  ok")
