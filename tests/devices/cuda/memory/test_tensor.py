"""DLPack and `__cuda_array_interface__`, in and out."""

from types import SimpleNamespace

import numpy as np
import pytest

from devices import get_device
from devices.cuda.memory import queue
from devices.kernel.dtypes import BF16, BOOL, F16, F32, I64
from devices.registry import adopt
from tests.devices.harness import by_interface, open_context, random


def by_dlpack(tensor):
    """The tensor, as if it were another library's."""
    return SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)


@pytest.mark.parametrize("dtype", [F32, F16, BF16, I64, BOOL], ids=str)
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 2)])
def test_a_dlpack_round_trip_copies_nothing(gpu, dtype, shape):
    array = random(*shape).astype(dtype)
    tensor = open_context().receive(array)
    adopted = adopt(by_dlpack(tensor))
    assert (adopted.address, adopted.device) == (tensor.address, gpu)
    del tensor  # The capsule keeps it alive.
    np.testing.assert_array_equal(adopted.numpy(), array, strict=True)


def test_the_interface_finds_the_device_from_the_address(emulator):
    tensor = open_context("cuda:1").receive(random(2, 3))
    adopted = adopt(by_interface(tensor))
    assert (adopted.address, adopted.device, adopted.shape) == (tensor.address, "cuda:1", (2, 3))


def test_unusable_arrays_are_refused(emulator):
    tensor, host = open_context().receive(random(2, 3)), random(2, 3)
    assert adopt(host) is None
    for changes, message in [
        ({"strides": (4, 8)}, "C-contiguous"),
        ({"data": (tensor.address + 1, False)}, "aligned"),
        ({"data": (host.ctypes.data, False)}, "memory of none"),
    ]:
        with pytest.raises(ValueError, match=message):
            adopt(by_interface(tensor, **changes))


@pytest.mark.parametrize("dtype", [F32, BOOL, I64, np.dtype(np.complex128)], ids=str)
def test_a_strided_array_that_is_only_read_is_copied(any_gpu, dtype):
    array = random(4, 6, 50).clip(0).astype(dtype)
    tensor = open_context().receive(array)
    for view in (array.T, array[::-1, 1::2, 3], np.broadcast_to(array[2, :, :1], (3, 6, 9))):
        first = tensor.address + view.ctypes.data - array.ctypes.data
        theirs = by_interface(tensor, shape=view.shape, strides=view.strides, data=(first, False))
        np.testing.assert_array_equal(adopt(theirs, may_copy=True).numpy(), view, strict=True)
    assert adopt(by_interface(tensor), may_copy=True).address == tensor.address


def test_we_wait_for_the_producers_stream(emulator):
    context, gpu = open_context(), get_device("cuda:0").gpu
    tensor, theirs = context.receive(random(8)), gpu.create_stream()
    context.finish()
    gpu.zero(tensor.address, tensor.nbytes, theirs)
    assert not context.to_host(adopt(by_interface(tensor, stream=theirs))).any()


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("default_stream", [True, False])
def test_a_consumer_reads_after_our_write_and_before_our_reuse(
    emulator, monkeypatch, default_stream, named
):
    """PyTorch names the stream that is current, and may then read on any other."""
    monkeypatch.setattr(queue, "MOST_DEFERRED_BLOCKS", 1)
    context, gpu = open_context(allocator="pooled"), get_device("cuda:0").gpu
    theirs = 1 if default_stream else gpu.create_stream()
    copy, tensor = context.empty(F32, (8,)), context.receive(random(8))
    address, capsule = tensor.address, tensor.__dlpack__(stream=theirs)
    if not named:
        side = gpu.create_stream()
        gpu.wait(side, gpu.record(theirs))
        theirs = side
    gpu.copy(copy.address, address, copy.nbytes, theirs)
    del tensor, capsule
    assert context.receive(random(8, seed=1)).address == address
    context.finish()
    gpu.synchronize(theirs)
    np.testing.assert_array_equal(copy.numpy(), random(8))


def test_exported_blocks_come_back_together_or_when_memory_is_short(emulator):
    context = open_context(allocator="pooled", limit=4 << 20)
    addresses = set()
    for _ in range(64):
        addresses.add(context.empty(F32, (8,)).__cuda_array_interface__["data"])
    assert (len(addresses), emulator.counts["synchronizations"]) == (16, 3)
    for _ in range(3):
        assert context.empty(BOOL, (3 << 20,)).__cuda_array_interface__
