"""Where CUDA, CuPy and cuBLASLt are stricter, or stranger, than one would guess."""

import numpy as np
import pytest

from devices import get_device
from devices.cuda.seam import Gemm, Layout, Refused
from devices.kernel.dtypes import BF16, F16, F32, I8, I32
from tests.devices.harness import open_context, random


def product(x, w, result, **changes):
    """`x @ w.T`, by cuBLASLt."""
    context, device = open_context(), get_device("cuda:0")
    (m, k), n = x.shape, len(w)
    layouts = Layout(k, n, k, 0), Layout(k, m, k, 0), Layout(n, m, n, 0)
    gemm = Gemm(*layouts, 1, True, False, False, False, "fp32", x.dtype, result)
    tensors = [context.receive(w), context.receive(x), *[context.empty(result, (m, n))] * 3]
    addresses = [tensor.address for tensor in tensors]
    device.gpu.gemm(gemm._replace(**changes), addresses, device.queue.stream)
    return tensors[3].numpy()


@pytest.mark.parametrize(
    ("operands", "result"), [(F16, F16), (F16, F32), (BF16, BF16), (BF16, F32), (I8, I32)], ids=str
)
def test_products_of_narrow_types_have_wide_sums(gpu, operands, result):
    x, w = (random(rows, 64, dtype=I8).astype(operands) // 4 for rows in (5, 8))
    x, w = x.astype(operands), w.astype(operands)
    wanted = (x.astype(F32) @ w.astype(F32).T).astype(result)
    np.testing.assert_array_equal(product(x, w, result), wanted, strict=True)


def test_what_cublaslt_cannot_do_is_refused(emulator):
    with pytest.raises(Refused, match="0 algorithms"):
        product(random(5, 7, dtype=I8), random(8, 7, dtype=I8), I32)
    with pytest.raises(Refused, match="3 algorithms"):
        product(random(5, 7), random(8, 7), F32, algorithm=3)
