"""ONNX's own operator tests, from the installed package, through `engine.ort`."""

import re
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import engine.ort as ort
from tests.engine.onnx.harness import assert_same

KNOWN = tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text())["failure"]
PARTS = 8
#: The emulator compiles with g++, so it takes one case in this many.
GPU_STRIDE = 80


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return plain(numpy_helper.to_array(value))
    if isinstance(value, list):
        return list(map(plain, value))
    if value is None:
        return None
    array = np.asarray(value)
    return array.astype(str).astype(object) if array.dtype.kind in "OUS" else array


def fault_of(case, provider):
    try:
        session = ort.InferenceSession(case.model.SerializeToString(), providers=[provider])
        names = [info.name for info in case.model.graph.input]
        for inputs, outputs in case.data_sets:
            results = session.run(None, dict(zip(names, map(plain, inputs))))
            for got, want in zip(results, map(plain, outputs), strict=True):
                # ONNX's own runner allows bfloat16 this much.
                coarse = isinstance(want, np.ndarray) and want.dtype.name == "bfloat16"
                assert_same(got, want, max(case.rtol, 2**-6 * coarse), case.atol)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return None


def surprises(cases, provider="CPUExecutionProvider", known=KNOWN):
    """The cases that fail and are not listed, and those that are listed and pass."""
    found = []
    for case in cases:
        entry = next((entry for entry in known if re.fullmatch(entry["names"], case.name)), None)
        fault = fault_of(case, provider)
        if fault and not (entry and fault.startswith("AssertionError")):
            found.append(f"{case.name}: {fault}")
        elif entry and not fault and not entry.get("by_chance"):
            found.append(f"{case.name}: it passes, so take it out of known_failures.toml")
    return found


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("executor", ["interpreter", "vm"])
def test_on_the_cpu(cases, executor, part, monkeypatch):
    monkeypatch.setenv("ENGINE_EXECUTOR", executor)
    assert surprises(cases[part::PARTS]) == []


def test_a_sample_on_the_gpu(cases, gpu):
    assert surprises(cases[::GPU_STRIDE], "CUDAExecutionProvider") == []


def test_each_known_failure_names_as_many_cases_as_it_says(cases):
    for entry in KNOWN:
        assert sum(bool(re.fullmatch(entry["names"], c.name)) for c in cases) == entry["count"]
        assert entry["reason"]
    assert sum(entry["count"] for entry in KNOWN) <= 0.03 * len(cases)


def test_a_stale_entry_and_a_missing_one_are_both_reported(cases):
    chosen = [case for case in cases if case.name in ("test_abs", "test_bernoulli_seed")]
    stale, missing = surprises(chosen, known=[{"names": "test_abs"}])
    assert stale.startswith("test_abs: it passes")
    assert missing.startswith("test_bernoulli_seed: AssertionError")
