"""Scan, sort and scatter, against NumPy."""

import numpy as np
import pytest

from devices.kernel.dtypes import F32, I64
from devices.kernel.expr import load, result
from devices.kernel.kernels import Scan, Scatter, Sort, Store
from devices.kernel.symbolic import var
from tests.devices.harness import S0, S1, blank, random, run

pytestmark = pytest.mark.usefixtures("any_device")
ROW, COLUMN = var("row", S0), var("column", S1)
AT = ROW * S1 + COLUMN


@pytest.mark.parametrize("shape", [(2, 0), (50, 1), (37, 5), (3, 100), (2, 1000), (1, 9001)])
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
