"""The limits that docs/operators.md states. Those on nesting are in test_validate.py."""

import numpy as np
import pytest

from engine import EngineError, ModelError, UnsupportedError
from engine.frontends.common.fourier import MAX_LENGTH
from engine.frontends.onnx.ops.standard.nn.detection import MOST_SAMPLES
from engine.graph.primitives import Map
from engine.ir.sizes import MAX_RANK, MOST_SIZES
from engine.ir.tracer import FOLD_FREELY
from tests.engine.frontends.onnx.harness import Interpreted, check, f32, i64, load, normal, run

FILLED = "g () => (y) { y = ConstantOfShape(shape) }"


def test_a_constant_that_grows_is_computed_when_the_model_runs():
    assert Interpreted(FILLED, weights={"shape": i64([FOLD_FREELY])}).count(Map) == 0
    assert Interpreted(FILLED, weights={"shape": i64([FOLD_FREELY + 1])}).count(Map) == 1
    assert Interpreted(FILLED, weights={"shape": i64([1 << 20, 1 << 20])}).count(Map) == 1


def test_no_constant_past_the_limit_is_folded(monkeypatch):
    text, weights = "g () => (y) { y = Neg(w) }", {"w": normal(2 * FOLD_FREELY)}
    assert Interpreted(text, weights=weights).count(Map) == 0
    monkeypatch.setattr("engine.ir.tracer.FOLD_LIMIT", 2 * FOLD_FREELY - 1)
    assert Interpreted(text, weights=weights).count(Map) == 1
    check(text, {}, weights=weights)


@pytest.mark.parametrize("executor", ["interpreter", "vm"])
@pytest.mark.parametrize("shape", [[1 << 24, 1 << 24], [1 << 32, 1 << 32], [1 << 62, 4]])
def test_a_tensor_that_no_memory_holds_is_refused(shape, executor):
    with pytest.raises((EngineError, MemoryError)):
        run(
            "g (int64[2] s) => (y) { y = ConstantOfShape(s) }", {"s": i64(shape)}, executor=executor
        )
    with pytest.raises((EngineError, MemoryError)):
        run(FILLED, {}, weights={"shape": i64(shape)}, executor=executor)


def test_rank():
    check(FILLED, {}, weights={"shape": np.ones(MAX_RANK, np.int64)})
    with pytest.raises(ModelError, match=f"the limit is {MAX_RANK}"):
        run(FILLED, {}, weights={"shape": np.ones(MAX_RANK + 1, np.int64)})


@pytest.mark.parametrize(
    "call",
    [
        *(f"{op}(x, s)" for op in ("Reshape", "Expand", "Tile", "Unsqueeze", "Pad")),
        *("ConstantOfShape(s)", "Slice(x, s, s)", 'Resize(x, "", "", s)', "Col2Im(z, s, s)"),
    ],
)
def test_an_absurd_rank_is_refused_before_its_sizes_are_read(call, monkeypatch):
    monkeypatch.delattr("engine.ir.shape_tensors.read_sizes")
    text = f"g (float[1] x, float[1,1,1] z, int64[n] s) => (y) {{ y = {call} }}"
    with pytest.raises(ModelError, match=f"the limit is {MAX_RANK}"):
        run(text, {"x": normal(1), "z": normal(1, 1, 1), "s": np.arange(60_000)})


def test_an_absurd_rank_of_an_input():
    with pytest.raises(ModelError, match=f"'x' has 5000 axes, and the limit is {MAX_RANK}"):
        load(f"g (float[{','.join('n' * 5000)}] x) => (y) {{ y = Identity(x) }}")


def test_sizes_read_from_a_tensor():
    text = f"g (int64[{MOST_SIZES + 1}] s) => (y) {{ y = Split(s, s) }}"
    with pytest.raises(UnsupportedError, match=f"more than {MOST_SIZES} elements"):
        run(text, {"s": np.ones(MOST_SIZES + 1, np.int64)})


def test_the_length_of_a_transform():
    text = "g (float[1,2,1] x) => (y) { y = DFT(x, length) }"
    with pytest.raises(UnsupportedError, match=f"the limit is {MAX_LENGTH}"):
        run(text, {"x": normal(1, 2, 1)}, weights={"length": i64(MAX_LENGTH + 1)})


def test_the_samples_of_a_region():
    text = """g (float[1,1,2,2] x, float[1,4] box) => (y) <int64[1] i = {0}> {
        y = RoiAlign(x, box, i) }"""
    with pytest.raises(EngineError, match=f"more than {MOST_SAMPLES} samples"):
        run(text, {"x": normal(1, 1, 2, 2), "box": f32([[0, 0, 1e9, 1e9]])})
