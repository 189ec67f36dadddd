"""Fixtures for the CUDA back end. All the code that a test ran is also compiled by NVRTC."""

import pytest

from devices import DeviceError, get_device
from tests import cuda_emulator
from tests.cuda_emulator import real_compiler


@pytest.fixture
def emulator():
    with cuda_emulator.install(devices=2) as installed:
        yield installed
    real_compiler.check(installed.sources)


@pytest.fixture(params=["forward", "backward", "hardware"])
def any_gpu(request):
    """The emulator in each warp order, and a real GPU."""
    if request.param != "hardware":
        request.getfixturevalue("emulator").warp_order = request.param
        return
    try:
        get_device("cuda:0")
    except DeviceError:
        pytest.skip("no GPU")
