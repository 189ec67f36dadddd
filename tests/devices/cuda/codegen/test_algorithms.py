"""What only CUDA chooses: the width of indexes, the library's epilogues and the precision."""

import numpy as np
import pytest

from devices.cuda import BACKEND
from devices.cuda.codegen import code
from devices.kernel.dtypes import F32, I64
from devices.kernel.expr import Expr, index, load, result
from devices.kernel.kernels import Kernel, Loops, Store
from devices.kernel.symbolic import var
from tests.devices.harness import S0, S1, blank, close, fold, random, run
from tests.devices.products import dense, matmul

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
    monkeypatch.setattr(code, "NARROW_LIMIT", 0)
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


def test_each_precision_rounds_in_its_own_way(emulator):
    sums = [linear(lambda *_: TOTAL, each)[0].tobytes() for each in ("fp32", "tf32", "fp16")]
    assert len(set(sums)) == 3
