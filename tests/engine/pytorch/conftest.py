import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def left(caplog):
    """Gives what has been left to PyTorch so far. A test that does not ask must leave nothing."""
    asked = []

    def lines():
        asked.append(True)
        return [r.getMessage() for r in caplog.get_records("call") if r.name == "engine.pytorch"]

    with caplog.at_level(logging.WARNING, "engine.pytorch"):
        yield lines
    assert asked or lines() == []
