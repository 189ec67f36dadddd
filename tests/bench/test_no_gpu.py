"""The scripts of `bench.no_gpu` run, and the one that compiles would notice bad machine code."""

import sys

import pytest

from bench.no_gpu import builds, counts
from devices.registry import get_backend, register_backend
from tests.cuda_emulator import real_compiler


@pytest.fixture
def given(monkeypatch, tmp_path):
    backend = get_backend("cuda")
    yield lambda *words: monkeypatch.setattr(sys, "argv", ["-", "--zoo", str(tmp_path), *words])
    register_backend(backend)


@real_compiler.needed
def test_builds(given, monkeypatch, capsys):
    given("mlp", "--arch", "sm_90")
    monkeypatch.setattr(real_compiler, "instructions", lambda *_: {"LDG.E.64": 1})
    assert builds.main() == 1
    printed = capsys.readouterr().out
    assert "the code for sm_90 lacks LDG.128" in printed and "spills on" not in printed


def test_counts(given, capsys):
    given("mlp")
    counts.main()
    name, launches, _, _, share, held, error, _ = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, share) == ("mlp/1:fp32", "0.0%") and int(launches) > 0
    assert 0.9 < float(held) < 1.1 and 0 < float(error) < 1e-5
