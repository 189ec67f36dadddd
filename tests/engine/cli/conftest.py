"""Runs the command in this process, in a folder with a few models."""

import json
from typing import NamedTuple

import onnx
import pytest

from engine.cli import main
from tests.engine.samples import dense, proto, transformer


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words, status=0):
        """Words may be given as one string."""
        with pytest.raises(SystemExit) as stopped:
            main(words[0].split() if len(words) == 1 else list(map(str, words)))
        result = Result(stopped.value.code, *self._capsys.readouterr())
        assert result.status == status, result
        assert "Traceback" not in result.err and "not expected" not in result.err
        return result

    def json(self, *words, status=0):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        words = words[0].split() if len(words) == 1 else words
        return json.loads(self(*words, "--json", status=status).out, parse_constant=refuse)

    def error(self, *words):
        result = self(*words, status=1)
        assert result.out == ""
        assert len(result.err.splitlines()) <= 5
        return result.err[result.err.index("error: ") :]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_DEVICE", "cpu")
    onnx.save(dense(), "dense.onnx")
    (tmp_path / "encoder.onnx").write_bytes(transformer())
    return Command(capsys)


@pytest.fixture
def write_model(cli):
    def write(text, weights=None):
        onnx.save(proto(text, weights), "model.onnx")

    return write
