"""The setting `weights`."""

import numpy as np
import pytest

import engine
from tests.engine.frontends.onnx.harness import normal
from tests.engine.passes.weights.samples import Sample, held_bytes, products


def layer(k, n):
    numbers = normal(k, n)
    return Sample("y = MatMul(x, w)", {"w": numbers}, numbers)


def error(model, sample, rows=5):
    x = normal(rows, len(sample.numbers))
    return np.linalg.norm(model.run({"x": x})[0] - x @ sample.numbers) / np.linalg.norm(
        x @ sample.numbers
    )


@pytest.mark.parametrize(("weights", "most", "share"), [("int8", 0.012, 0.3), ("int4", 0.1, 0.2)])
def test_a_large_matrix_is_quantised(weights, most, share, device):
    sample = layer(301, 256)
    model = sample.load(weights=weights, device=device)
    assert most / 4 < error(model, sample) < most
    assert held_bytes(model) < share * sample.numbers.nbytes


def test_signed_bytes_on_each_instruction_set(machine):
    sample = layer(301, 256)
    model = sample.load(weights="int8")
    assert all(error(model, sample, rows) < 0.012 for rows in (1, 11))


@pytest.mark.parametrize(("k", "n"), [(256, 255), (31, 4096)])
def test_a_small_or_thin_matrix_is_not(k, n):
    assert error(layer(k, n).load(weights="int4"), layer(k, n)) < 1e-6


def test_nor_is_one_that_is_not_finite():
    sample = layer(256, 256)
    sample.numbers[3, 4] = np.inf
    assert products(sample.load(weights="int8"))[0].arithmetic == "float32"


def test_the_variable_and_a_saved_file_carry_the_setting(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("ENGINE_WEIGHTS", "INT4")
        layer(256, 256).load().executable.save(tmp_path / "saved.engine")
    assert products(engine.load(tmp_path / "saved.engine", device="cpu"))[0].arithmetic == "int8"
    with pytest.raises(engine.ConfigError, match="weights: expected one of stored, int8, int4"):
        layer(8, 8).load(weights="int3")


@pytest.mark.parametrize(("weights", "share"), [("int8", 0.3), ("int4", 0.2)])
@pytest.mark.parametrize("form", ["MatMul", "Gemm", "float16", "module"])
def test_a_portable_file_holds_the_codes(tmp_path, weights, share, form):
    sample, x = layer(301, 256), normal(3, 301)
    if form == "Gemm":
        sample = Sample(
            "y = Gemm <transB = 1> (x, w)", {"w": sample.numbers.T.copy()}, sample.numbers
        )
    if form == "float16":
        nodes = "h = Cast <to = 10> (x) y = MatMul(h, w)"
        sample = Sample(nodes, {"w": sample.numbers.astype("f2")}, sample.numbers)
    model = sample.load(weights=weights)
    if form == "module":
        builder = engine.Builder()

        @builder.function(builder.tensor("float32", "n", 301))
        def main(x):
            return builder.op("MatMul", x, builder.constant(sample.numbers))

        model = engine.load(builder.module(), weights=weights, device="cpu")
    model.executable.save(path := tmp_path / "saved.engine", portable=True)
    assert path.stat().st_size < share * sample.numbers.nbytes
    again = engine.load(path, device="cpu")
    np.testing.assert_array_equal(again.run({"x": x})[0], model.run({"x": x})[0])
    assert held_bytes(again) == held_bytes(model)
