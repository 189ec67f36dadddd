"""Matrix products, convolutions and attention, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from devices.kernel.dtypes import F32, I16, I32
from devices.kernel.expr import load, result
from devices.kernel.kernels import Attention, Store
from devices.kernel.symbolic import var
from tests.devices.harness import S0, S1, S2, S3, blank, close, random, run
from tests.devices.products import conv, dense, matmul

pytestmark = pytest.mark.usefixtures("any_device")
B, M, N, K = var("b", S0), var("m", S1), var("n", S2), var("k", S3)
TOTAL = result(F32)


@pytest.mark.parametrize("sizes", [(3, 5, 7, 9), (1, 1, 1, 1), (2, 3, 4, 0), (2, 0, 4, 3)])
def test_batches_with_b_transposed_and_a_transposed_result(sizes):
    batch, m, n, k = sizes
    a, b = dense(B, M, K), dense(B, N, K)
    body = matmul((B,), M, N, K, a, b, False, (Store(2, dense(N, B, M), TOTAL + 1),))
    x, y = random(batch, m, k), random(batch, n, k, seed=1)
    (got,) = run(body, [x, y], [blank(n, batch, m)], sizes)
    close(got, np.einsum("bmk,bnk->nbm", x, y) + 1)


def test_heads_interleaved_in_memory():
    head = var("head", 3)
    a, b = dense(B, M, head, K), dense(B, N, head, K)
    body = matmul((B, head), M, N, K, a, b, False, (Store(2, dense(B, head, M, N), TOTAL),))
    x, y = random(2, 130, 3, 19), random(2, 65, 3, 19)
    (got,) = run(body, [x, y], [blank(2, 3, 130, 65)], (2, 130, 65, 19))
    close(got, np.einsum("bmhk,bnhk->bhmn", x, y))


@pytest.mark.parametrize("columns", [2, 70])
def test_int16_operands(columns):
    m, n, k = var("m", 9), var("n", columns), var("k", 33)
    a, b = dense(m, k), dense(k, n)
    body = matmul((), m, n, k, a, b, True, (Store(2, dense(m, n), result(I32)),), I16)
    x, y = random(9, 33, dtype=I16), random(33, columns, dtype=I16)
    (got,) = run(body, [x, y], [blank(9, columns, dtype=I32)])
    np.testing.assert_array_equal(got, x.astype(I32) @ y.astype(I32))


@pytest.mark.parametrize(
    ("images", "groups", "k", "n", "window", "stride", "dilation", "pad"),
    [
        pytest.param(2, 1, 8, 8, 1, 1, 1, 0, id="pointwise"),
        pytest.param(2, 1, 3, 8, 3, 2, 1, 1, id="few pixels"),
        pytest.param(600, 1, 3, 8, 3, 2, 1, 1, id="many pixels"),
        pytest.param(2, 2, 4, 9, 2, 1, 2, 1, id="grouped"),
        pytest.param(2, 6, 1, 1, 3, 1, 1, 1, id="depthwise"),
    ],
)
def test_conv(images, groups, k, n, window, stride, dilation, pad):
    x, w = random(images, 11, 9, groups, k), random(groups, window, window, k, n)
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0), (0, 0)])
    span = dilation * (window - 1) + 1
    patches = sliding_window_view(padded, (span, span), (1, 2))
    patches = patches[:, ::stride, ::stride, :, :, ::dilation, ::dilation]
    wanted = np.einsum("iyxgkab,gabkn->iyxgn", patches, w)
    pixel = (var("y", wanted.shape[1]), var("x", wanted.shape[2]))
    group, column = var("g", groups), var("n", n)
    stores = (Store(2, dense(B, *pixel, group, column), abs(TOTAL)),)
    geometry = ((11, 9), window, stride, dilation, pad)
    body = conv((B, *pixel), group, column, var("k", k), *geometry, True, stores)
    close(run(body, [x, w], [blank(*wanted.shape)], [images])[0], abs(wanted))


def attend(depth, width, mask, nan_to_zero, odd_value=None):
    (m, n), d, e = mask.shape, var("d", depth), var("e", width)
    operands = [load(slot, F32, dense(B, *at)) for slot, at in enumerate([(M, d), (N, d), (N, e)])]
    score = TOTAL * 0.25 + load(3, F32, dense(M, N))
    stores = (Store(4, dense(B, M, e), TOTAL),)
    body = Attention((B,), M, N, d, e, *operands, score, nan_to_zero, stores)
    q, k, v = random(2, m, depth), random(2, n, depth, seed=1), random(2, n, width, seed=2)
    if odd_value is not None:
        v[1, 2, 3] = odd_value
    (got,) = run(body, [q, k, v, mask], [blank(2, m, width)], (2, m, n))
    scores = q @ k.swapaxes(1, 2) * 0.25 + mask
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(2, keepdims=True, initial=-np.inf))
        weights /= weights.sum(2, keepdims=True)
    close(got, (np.nan_to_num(weights) if nan_to_zero else weights) @ v)


@pytest.mark.parametrize(
    ("depth", "width", "m", "n"),
    [(32, 32, 17, 70), (32, 32, 1, 1), (32, 32, 3, 0), (5, 33, 4, 32), (256, 256, 9, 33)],
)
def test_attention(depth, width, m, n):
    attend(depth, width, random(m, n), False)


@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_attention_with_undefined_rows(nan_to_zero):
    mask = np.zeros((5, 40), F32)
    mask[0], mask[1, :35], mask[2, 3], mask[3, 36] = -np.inf, -np.inf, np.nan, np.inf
    attend(32, 32, mask, nan_to_zero)
    attend(32, 32, mask, nan_to_zero, odd_value=np.nan)
