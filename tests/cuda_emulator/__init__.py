"""A strict, emulated CUDA, for tests on machines with no GPU.

It stands in for CuPy's and nvmath's bindings, so everything in `devices.cuda` runs as it would on
hardware. Generated kernels are compiled by g++ and run thread by thread.
"""

from devices.cuda.backend import CudaBackend
from devices.registry import get_backend, register_backend
from tests.cuda_emulator.bindings import EmulatedLibraries
from tests.cuda_emulator.machine import Machine, Violation
from tests.systems import WINDOWS

__all__ = ["Emulator", "Violation", "install"]


class Emulator(Machine):
    """Also a context manager that uninstalls itself. `Machine` has the counts and the settings."""

    def __init__(self, devices, warp_order, capacity, arch):
        super().__init__(devices, warp_order, capacity, arch)
        self._replaced = get_backend("cuda")
        register_backend(CudaBackend(EmulatedLibraries(self)))

    def uninstall(self):
        """Models that are already loaded go on using this emulator."""
        register_backend(self._replaced)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.uninstall()


def install(devices=2, *, warp_order="forward", capacity=8 << 30, arch=90):
    """Makes `cuda:0` and so on exist in this process. `warp_order` may also be "backward"."""
    if WINDOWS:
        import pytest  # Processes that are not tests use the emulator too.

        pytest.skip("the emulator needs g++")
    return Emulator(devices, warp_order, capacity, arch)
