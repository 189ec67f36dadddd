"""Settings for every test, and the `device` fixture."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

# One folder for all runs, so that kernels compile once, and the user's own cache is left alone.
_CACHE = Path(tempfile.gettempdir()) / f"tensor-engine-tests-{os.getuid()}"
os.environ.setdefault("ENGINE_CACHE_DIR", str(_CACHE))
# A test that wants its kernels timed says so. The others count launches, and need them to repeat.
os.environ.setdefault("ENGINE_TUNE", "false")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A background job starts with Ctrl-C ignored, and would pass that on to the processes it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
