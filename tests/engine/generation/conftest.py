"""Generators on tiny models, each with the function that gives its right logits."""

import pytest

import engine
from tests.language_models import write_checkpoint, write_export, write_reciter

_EXPORTS = {"concat": {}, "merged": {"merged": True}, "no positions": {"positions": False}}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Takes the kind of model. Its generator is new each time, and so has an empty cache."""
    written = {}

    def open_generator(kind="checkpoint"):
        if kind not in written:
            folder = tmp_path_factory.mktemp("model")
            if kind == "checkpoint":
                written[kind] = folder, write_checkpoint(folder)
            else:
                written[kind] = folder, write_export(folder / "onnx/model.onnx", **_EXPORTS[kind])
        folder, forward = written[kind]
        return engine.Generator(folder, device="cpu"), forward

    return open_generator


@pytest.fixture(scope="session")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def reciter(tmp_path):
    """Takes a text with no byte twice, and gives a generator that says it."""
    return lambda text: engine.Generator(write_reciter(tmp_path, [*text.encode()]), device="cpu")


@pytest.fixture
def steps(monkeypatch):
    """The shape of the tokens of each step that any stream takes."""
    shapes, run = [], engine.Stream.run

    def counted(stream, feed, *rest, **options):
        shapes.append(feed["input_ids"].shape)
        return run(stream, feed, *rest, **options)

    monkeypatch.setattr(engine.Stream, "run", counted)
    return shapes
