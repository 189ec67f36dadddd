"""What only CUDA chooses: the width of indexes, the library's epilogues and the precision."""

import numpy as np
import pytest

import engine
from devices.cuda import BACKEND
from devices.cuda.codegen import code
from devices.kernel.dtypes import F32, I64
from devices.kernel.expr import Expr, index, load, result
from devices.kernel.kernels import Kernel, Loops, Store
from devices.kernel.symbolic import var
from tests.cuda_emulator import real_compiler
from tests.devices.harness import S0, S1, blank, close, fold, random, run
from tests.devices.products import dense, matmul
from tests.engine.frontends.onnx.harness import model_of

on_any_gpu = pytest.mark.usefixtures("any_gpu")
B, M = ROW, COLUMN = var("row", S0), var("column", S1)
AT, TOTAL = ROW * S1 + COLUMN, result(F32)


def test_indexes_are_32_bits_only_when_all_of_them_fit():
    # Few threads, but one of them reaches far.
    body = Loops((ROW,), (Store(1, ROW, load(0, F32, ROW * S1)),))
    calls = BACKEND.target("sm_90", "fp32").code(Kernel(body, (F32, F32), (S0, S1))).calls
    assert [calls(sizes)[0].wide for sizes in [(8, 8), (8, 1 << 29), (1 << 31, 0)]] == [
        *(False, True, True)
    ]


@on_any_gpu
def test_64_bit_indexes(monkeypatch):
    far = (ROW * S1 + 5) // S1
    (got,) = run(
        Loops((ROW,), (Store(0, ROW, index(far)),)), [], [blank(9, dtype=I64)], (9, 1 << 40)
    )
    np.testing.assert_array_equal(got, np.arange(9))
    monkeypatch.setattr(code, "INT32_INDEX_LIMIT", 0)
    data = random(11, 67)
    body = Loops((ROW,), (Store(1, ROW, fold("min", load(0, F32, AT), COLUMN)),))
    np.testing.assert_array_equal(run(body, [data], [blank(11)], data.shape)[0], data.min(1))


def linear(epilogue, precision="fp32"):
    """Runs a layer with 24 inputs and 16 outputs. Gives its result, product, bias and residual."""
    n, k = var("n", 16), var("k", 24)
    value = epilogue(load(2, F32, n), load(3, F32, dense(B, M, n)))
    a, b = dense(B, M, k), dense(k, n)
    body = matmul((B,), M, n, k, a, b, True, (Store(4, dense(B, M, n), value),))
    x, w, bias, residual = inputs = random(2, 5, 24), random(24, 16), random(16), random(2, 5, 16)
    return run(body, inputs, [blank(2, 5, 16)], (2, 5), precision)[0], x @ w, bias, residual


def test_bias_and_residual_need_no_kernel(emulator):
    got, product, bias, residual = linear(lambda bias, residual: bias + TOTAL + residual)
    close(got, product + bias + residual)
    assert (emulator.counts["gemms"], emulator.counts["launches"]) == (1, 0)


def test_any_other_epilogue_is_one_kernel(emulator):
    got, product, bias, residual = linear(lambda bias, x: Expr.apply("tanh", TOTAL + bias) * x)
    close(got, np.tanh(product + bias) * residual)
    assert (emulator.counts["gemms"], emulator.counts["launches"]) == (1, 1)


@on_any_gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_precision(precision):
    got, product, bias, residual = linear(
        lambda bias, residual: Expr.apply("max", TOTAL + bias + residual, 0), precision
    )
    close(got, np.maximum(product + bias + residual, 0), 1e-5 if precision == "fp32" else 3e-2)


@on_any_gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_relu_after_a_gemm_keeps_nan(dtype, precision):
    """cuBLASLt's own ReLU need not, and the emulator's does not."""
    x, w = (random(40, 64).astype("f2" if dtype == "float16" else "f4") for _ in "xw")
    x[3, 5] = np.nan
    text = f"g ({dtype}[M,64] x, {dtype}[64,N] w) => (y) {{ p = MatMul(x, w)  y = Relu(p) }}"
    model = engine.load(model_of(text), device="cuda:0", precision=precision)
    is_nan = np.isnan(model(x=x, w=w.T.copy())["y"])
    assert is_nan[3].all() and is_nan.sum() == 40


def test_elementwise_work_and_reductions_keep_denormals(emulator):
    text = "g (float[N] x) => (y, total) { y = Mul(x, scale)  total = ReduceSum(x) }"
    model = engine.load(model_of(text, weights={"scale": np.float32(0.5)}), device="cuda:0")
    x = np.float32(2.0**-140) * np.arange(64, dtype=F32)
    y, total = model.run({"x": x})
    assert y.tolist() == [n * 2.0**-141 for n in range(64)] and total[0] == 2016 * 2.0**-140
    # On a GPU it is each instruction that says whether it flushes.
    found = {
        name for text in emulator.sources for name in real_compiler.instructions(text, "sm_90")
    }
    assert {"FMUL", "FADD"} <= found and not found & {"FMUL.FTZ", "FADD.FTZ"}


def test_each_precision_rounds_in_its_own_way(emulator):
    sums = [linear(lambda *_: TOTAL, each)[0].tobytes() for each in ("fp32", "tf32", "fp16")]
    assert len(set(sums)) == 3
