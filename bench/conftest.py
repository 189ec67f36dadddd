"""The reference models, for the benchmarks that need them."""

from pathlib import Path

import pytest

from bench.models import zoo


def pytest_collection_modifyitems(items):
    """Building a model takes minutes, so the tests' time limit does not apply."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(0))


def pytest_addoption(parser):
    parser.addoption("--zoo", type=Path, default=zoo.FOLDER, help="where the models are kept")


@pytest.fixture
def cases_of(request):
    """Gives a model's input files, beside which is its model.onnx."""

    def find(name):
        try:
            return zoo.cases_of(name, request.config.getoption("--zoo"))
        except ImportError as error:
            pytest.skip(f"{name} cannot be built: {error}")

    return find
