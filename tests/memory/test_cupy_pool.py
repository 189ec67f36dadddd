"""The adapter for CuPy's pool: on the real one if there is a GPU, and always on a stand-in."""

import sys
import weakref
from types import SimpleNamespace

import pytest

from devices import DeviceError, get_device
from memory import InvalidFreeError, Trace, create_allocator
from memory.compare import compare

NAME = "memory.cupy_pool:CupyPool"


class Pointer:
    def __init__(self, ptr):
        self.ptr = ptr


class Chunks:
    def __init__(self, allocate, free):
        self.malloc = lambda nbytes: (allocate(nbytes, 0), lambda address: free(address, 0))


class Pool:
    """Reuses a block for the same size, once its pointer is dropped."""

    def __init__(self, malloc):
        self._malloc, self._idle = malloc, {}

    def malloc(self, nbytes):
        idle = self._idle.setdefault(nbytes, [])
        chunk = idle.pop() if idle else self._malloc(nbytes)
        weakref.finalize(pointer := Pointer(chunk[0]), idle.append, chunk)
        return pointer

    def free_all_blocks(self):
        for idle in self._idle.values():
            while idle:
                address, free = idle.pop()
                free(address)


@pytest.fixture(params=["stand-in", "hardware"])
def memory(request, monkeypatch, source):
    if request.param == "hardware":
        try:
            return get_device("cuda:0").memory
        except DeviceError:
            pytest.skip("no GPU")
    runtime = SimpleNamespace(getDeviceCount=lambda: 1)
    cuda = SimpleNamespace(MemoryPool=Pool, PythonFunctionAllocator=Chunks, runtime=runtime)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    return source


def test_its_raw_calls_are_counted(memory):
    (measured,) = compare(Trace((4096, 4096, -1, 4096, -2, -3)), [NAME], memory)
    assert (measured.raw_calls, measured.peak_live, measured.peak_reserved) == (2, 8192, 8192)
    pool = create_allocator(NAME, memory)
    pool.free(address := pool.allocate(0))
    with pytest.raises(InvalidFreeError):
        pool.free(address)
    pool.trim()
    assert pool.stats().reserved == 0


def test_without_cupy(monkeypatch, source):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ValueError, match="CuPy's pool cannot be used"):
        create_allocator(NAME, source)
