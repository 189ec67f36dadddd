"""Settings for every test, and the `device` fixture."""

import getpass
import os
import tempfile
from pathlib import Path

import pytest

from tests.systems import WINDOWS, heed_ctrl_c

# One folder for all runs, so that kernels compile once, and the user's own cache is left alone.
_CACHE = Path(tempfile.gettempdir()) / f"tensor-engine-tests-{getpass.getuser()}"
os.environ.setdefault("ENGINE_CACHE_DIR", str(_CACHE))
# A test that wants its kernels timed says so. The others count launches, and need them to repeat.
os.environ.setdefault("ENGINE_TUNE", "false")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
heed_ctrl_c()

#: The marks for what a system may lack, and whether this one has it.
_NEEDS = {name: hasattr(os, name) for name in ("fork", "killpg", "openpty", "getuid")} | {
    "gcc": not WINDOWS
}


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if not _NEEDS[mark.args[0]]:
            pytest.skip(f"it needs {mark.args[0]}")


@pytest.fixture
def gpu():
    """The name of a real GPU if there is one, or else of one emulated for this test alone."""
    from devices import DeviceError, get_device
    from tests import cuda_emulator

    try:
        get_device("cuda:0")
    except DeviceError:
        with cuda_emulator.install(devices=2):
            yield "cuda:0"
    else:
        yield "cuda:0"


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    """Runs a test once on the CPU and once on `gpu`."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")
