"""Tries each call of the seam on its own, so that a failure on new hardware names its cause."""

import itertools
from collections.abc import Callable

import numpy as np

from devices.cuda.context import CudaDevice
from devices.cuda.seam import LEGACY_STREAM, PRECISIONS, Gemm, Layout
from devices.cuda.target import compiler_options
from devices.cuda.tensor import Block, CudaTensor
from devices.kernel.dtypes import Array
from devices.registry import adopt, survey
from memory import NaiveAllocator

Check = Callable[[CudaDevice], None]
_NUMBERS = np.arange(64, dtype=np.float32)
_ADD = 'extern "C" __global__ void add(float* x, long long n) { x[threadIdx.x] += n; }'


def report(check: Check, device: CudaDevice) -> None:
    check(device)
    print(f"  ok  {check.__name__.replace('_', ' ')}")


def _put(device: CudaDevice, array: Array) -> CudaTensor:
    block = Block(device.queue, NaiveAllocator(device.memory), array.nbytes)
    device.queue.upload(block.address, array)
    return CudaTensor(device.name, block, block.address, array.dtype, array.shape)


def _add(device: CudaDevice) -> int:
    cubin, _ = device.gpu.libraries.compile(_ADD, compiler_options(device.gpu.arch))
    return device.gpu.load(cubin, ["add"])["add"]


def allocate_and_free(device: CudaDevice) -> None:
    gpu = device.gpu
    address, pinned = gpu.allocate(1000), gpu.allocate_pinned(1000)
    assert address % device.memory.alignment == 0
    assert [gpu.owner(at) for at in (address, pinned, _NUMBERS.ctypes.data)] == [0, None, None]
    gpu.free(address)
    gpu.free_pinned(pinned)


def run_out_of_memory(device: CudaDevice) -> None:
    try:
        device.gpu.allocate(2 * device.gpu.capacity)
    except MemoryError:
        return
    raise AssertionError("twice the GPU's memory was granted")


def copy_and_zero(device: CudaDevice) -> None:
    queue, first, second = device.queue, _put(device, _NUMBERS), _put(device, -_NUMBERS)
    queue.copy_from(queue, second.address, first.address, first.nbytes)
    device.gpu.zero(first.address, first.nbytes, queue.stream)
    np.testing.assert_array_equal([first.numpy(), second.numpy()], [0 * _NUMBERS, _NUMBERS])


def copy_between_gpus(device: CudaDevice) -> None:
    source = _put(device, _NUMBERS)
    for other in survey()[0]:
        if isinstance(other, CudaDevice):
            target = _put(other, -_NUMBERS)
            other.queue.copy_from(device.queue, target.address, source.address, source.nbytes)
            np.testing.assert_array_equal(target.numpy(), _NUMBERS)


def compile_and_launch(device: CudaDevice) -> None:
    x = _put(device, _NUMBERS)
    device.gpu.launch(_add(device), 1, x.size, [x.address, -3], device.queue.stream)
    np.testing.assert_array_equal(x.numpy(), _NUMBERS - 3)


def order_streams(device: CudaDevice) -> None:
    x, add = _put(device, _NUMBERS), _add(device)
    for stream in (LEGACY_STREAM, device.gpu.create_stream()):
        device.queue.lead(stream)
        device.gpu.launch(add, 1, x.size, [x.address, 1], stream)
        device.queue.follow(stream)
    np.testing.assert_array_equal(x.numpy(), _NUMBERS + 2)
    device.gpu.synchronize_all()


def capture_and_replay(device: CudaDevice) -> None:
    gpu, x, add = device.gpu, _put(device, _NUMBERS), _add(device)
    graph = device.queue.capture(lambda stream: gpu.launch(add, 1, x.size, [x.address, 1], stream))
    for _ in range(3):
        gpu.replay(graph, device.queue.stream)
    gpu.destroy_graph(graph)
    np.testing.assert_array_equal(x.numpy(), _NUMBERS + 3)


def multiply(device: CudaDevice) -> None:
    for precision, transposed, batch in itertools.product(PRECISIONS, (False, True), (1, 3)):
        _product(device, precision, batch, transposed, epilogue=(False, False, False))


def multiply_with_epilogues(device: CudaDevice) -> None:
    for precision, *epilogue in itertools.product(PRECISIONS, *[(False, True)] * 3):
        _product(device, str(precision), 1, False, tuple(map(bool, epilogue)))


def _product(
    device: CudaDevice, precision: str, batch: int, transposed: bool, epilogue: tuple[bool, ...]
) -> None:
    """Launched directly and then from a graph, with aligned sizes and with odd ones."""
    add_c, add_bias, relu = epilogue
    for m, n, k in ((16, 64, 96), (5, 7, 9)):
        shapes = [(batch, k, n), (batch, m, k), (batch, m, n), (batch, m, n), (n,)]
        rng = np.random.default_rng(0)
        w, x, c, d, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
        wanted = x @ w + c * add_c + bias * add_bias
        stored = w.swapaxes(1, 2) if transposed else w
        of_w, of_x, of_d = (
            Layout(each.shape[2], each.shape[1], each.shape[2], each[0].size * (batch > 1))
            for each in (stored, x, d)
        )
        gemm = Gemm(of_w, of_x, of_d, batch, transposed, add_c, add_bias, relu, precision)
        tensors = [_put(device, each) for each in (stored, x, c, d, bias)]
        addresses = [tensors[3 if n == 2 and not add_c else n].address for n in range(5)]
        direct, replayed = _both_ways(device, gemm, addresses, tensors[3])
        tolerance = 1e-4 if precision == "fp32" else 0.1
        for got in (direct, replayed):
            np.testing.assert_allclose(
                got, np.maximum(wanted, 0) if relu else wanted, atol=tolerance, err_msg=str(gemm)
            )


def _both_ways(
    device: CudaDevice, gemm: Gemm, addresses: list[int], out: CudaTensor
) -> tuple[Array, Array]:
    gpu, queue = device.gpu, device.queue
    gpu.gemm(gemm, addresses, queue.stream)
    direct = out.numpy()
    gpu.zero(out.address, out.nbytes, queue.stream)
    graph = queue.capture(lambda stream: gpu.gemm(gemm, addresses, stream))
    gpu.replay(graph, queue.stream)
    gpu.destroy_graph(graph)
    return direct, out.numpy()


def exchange_with_cupy(device: CudaDevice) -> None:
    import cupy

    ours, theirs = _put(device, _NUMBERS), cupy.asarray(_NUMBERS) + 1
    for view in (cupy.from_dlpack(ours), cupy.asarray(ours)):
        assert view.data.ptr == ours.address
        np.testing.assert_array_equal(view.get(), _NUMBERS)
    adopted = adopt(theirs)
    assert isinstance(adopted, CudaTensor) and adopted.address == theirs.data.ptr
    np.testing.assert_array_equal(adopted.numpy(), _NUMBERS + 1)


def exchange_with_pytorch(device: CudaDevice) -> None:
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        ours = _put(device, _NUMBERS)
        view = torch.from_dlpack(ours)
        assert view.data_ptr() == ours.address
        adopted, strided = adopt(view + 1), adopt(view[::3], may_copy=True)
    assert isinstance(adopted, CudaTensor) and isinstance(strided, CudaTensor)
    np.testing.assert_array_equal(strided.numpy(), _NUMBERS[::3])
    np.testing.assert_array_equal(adopted.numpy(), _NUMBERS + 1)


CHECKS: list[Check] = [
    allocate_and_free,
    run_out_of_memory,
    copy_and_zero,
    copy_between_gpus,
    compile_and_launch,
    order_streams,
    capture_and_replay,
    multiply,
    multiply_with_epilogues,
]
#: These need the other libraries to see the GPU too.
CHECKS_WITH_PEERS: list[Check] = [exchange_with_cupy, exchange_with_pytorch]
