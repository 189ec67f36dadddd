import pytest

from devices.cpu import backend
from devices.cpu.machine import ARCHITECTURES
from tests.devices.harness import like


@pytest.fixture(params=list(ARCHITECTURES))
def machine(request, monkeypatch):
    """This processor with another's tiles. Instructions that it lacks are spelled out."""
    chosen = like(request.param)
    monkeypatch.setattr(backend, "host", lambda: chosen)
    return chosen
