"""Scan, sort and scatter, against NumPy."""

import numpy as np
import pytest

from devices.kernel.dtypes import F32, F64, I8, I64, U32
from devices.kernel.expr import load, result
from devices.kernel.kernels import Scan, Scatter, Sort, Store
from devices.kernel.symbolic import var
from tests.devices.harness import S0, S1, S2, blank, random, run

pytestmark = pytest.mark.usefixtures("any_device")
ROW, COLUMN = var("row", S0), var("column", S1)
AT = ROW * S1 + COLUMN


@pytest.mark.parametrize(
    "shape", [(2, 0), (50, 1), (37, 5), (3, 100), (2, 1000), (1, 32767), (3, 32769)]
)
def test_scan(shape):
    data = random(*shape, dtype=I64)
    body = Scan((ROW,), COLUMN, "add", load(0, I64, AT), (Store(1, AT, result(I64) * 2),))
    (got,) = run(body, [data], [blank(*shape, dtype=I64)], shape)
    np.testing.assert_array_equal(got, 2 * data.cumsum(1))


def test_a_strided_scan_keeps_nan():
    data = random(40, 9)
    data[20, 3] = np.nan
    body = Scan((COLUMN,), ROW, "max", load(0, F32, AT), (Store(1, AT, result(F32)),))
    (got,) = run(body, [data], [blank(40, 9)], data.shape)
    np.testing.assert_array_equal(got, np.maximum.accumulate(data, 0))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("shape", [(3, 0), (4, 1), (3, 256), (2, 257), (3, 700), (1, 2049)])
def test_sort_is_stable_and_nan_is_greatest(shape, descending):
    keys = np.round(random(*shape) * 3)
    keys[keys == 2] = np.nan
    body = Sort((ROW,), COLUMN, load(0, F32, AT), descending, 1)
    (got,) = run(body, [keys], [blank(*shape, dtype=I64)], shape)
    ranks = np.nan_to_num(keys, nan=1e9)
    np.testing.assert_array_equal(got, np.argsort(-ranks if descending else ranks, kind="stable"))


@pytest.mark.parametrize("kind", ["set", "add"])
@pytest.mark.parametrize("shape", [(0, 2), (9, 3), (600, 1)])
def test_scatter_applies_updates_in_order(shape, kind):
    rows, updates, start = random(shape[0], dtype=I64) % 8 - 1, random(*shape), random(7, shape[1])
    body = Scatter(ROW, COLUMN, load(0, I64, ROW), load(1, F32, AT), kind, 7, 2)
    (got,) = run(body, [rows, updates], [start], shape)
    for row, update in zip(rows, updates):
        if row >= 0:
            start[row] = update if kind == "set" else start[row] + update
    np.testing.assert_array_equal(got, start)


def test_scatter_to_distinct_rows():
    rows, updates, start = np.arange(90)[::-1] - 9, random(90, 3), random(99, 3, seed=1)
    body = Scatter(ROW, COLUMN, load(0, I64, ROW), load(1, F32, AT), "set", 99, 2, distinct=True)
    (got,) = run(body, [rows, updates], [start], updates.shape)
    start[rows[:81]] = updates[:81]
    np.testing.assert_array_equal(got, start)


def ranked(keys, descending):
    ranks = np.unique(keys, return_inverse=True)[1].reshape(keys.shape)  # NaN comes last.
    return np.argsort(-ranks if descending else ranks, kind="stable")


@pytest.mark.parametrize(
    ("rows", "length", "k"),
    [
        *[(2, 0, 0), (2, 9, 0), (2, 9, 9), (70, 17, 3), (3, 513, 1), (2, 4096, 256)],
        *[(2, 4097, 128), (1, 8200, 129), (1, 4100, 1024), (1, 4100, 1025), (1, 4200, 4100)],
        (2, 21000, 1000),
    ],
)
def test_the_first_of_a_sort(rows, length, k):
    keys = np.round(random(rows, length) * 9)
    keys[keys == 20], keys[keys == 21], keys[keys > 22] = np.nan, np.inf, -np.inf
    body = Sort((ROW,), COLUMN, load(0, F32, AT), True, 1, S2)
    (got,) = run(body, [keys], [blank(rows, k, dtype=I64)], (rows, length, k))
    np.testing.assert_array_equal(got, ranked(keys, True)[:, :k])


@pytest.mark.parametrize("dtype", [F64, I8, I64, U32], ids=str)
def test_the_least_of_other_types(dtype):
    if dtype == F64:
        values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-300, -1e-300]
    else:
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, np.iinfo(dtype).max - 1]
    keys = np.random.default_rng(0).choice(np.array(values, dtype), (3, 40))
    row, column = var("row", 3), var("column", 40)
    body = Sort((row,), column, load(0, dtype, row * 40 + column), False, 1, 37)
    (got,) = run(body, [keys], [blank(3, 37, dtype=I64)])
    np.testing.assert_array_equal(got, ranked(keys, False)[:, :37])
