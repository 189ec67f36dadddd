"""The search for each block's scale and offset."""

import numpy as np
import pytest

from engine import ir
from engine.passes.editing import constant_from
from engine.passes.weights.rounding import Inputs, rounded
from tests.engine.frontends.onnx.harness import normal


def decoded(found, length):
    parts = list(map(ir.constant, found.parts))
    return constant_from(lambda: ir.decoded(found.format, parts, length)).array()


@pytest.mark.parametrize("bits", [4, 5, 6])
@pytest.mark.parametrize("length", [33, 576, 700])
def test_searching_beats_rounding_to_the_nearest(bits, length):
    numbers = normal(300, length)
    plain, searched = (
        (decoded(rounded(numbers, bits, searches), length) - numbers).std()
        for searches in (False, True)
    )
    assert searched < 0.97 * plain < 1.5 / 2**bits


def test_the_columns_that_count_get_the_least_error():
    numbers, counts, means = normal(200, 256), np.arange(256) % 16 == 0, normal(256)
    found = rounded(
        numbers, 4, True, Inputs(np.full(256, 2, "f4"), counts + np.float32(0.01), means)
    )
    errors = 2 * numbers - decoded(found, 256)
    assert errors[:, counts].std() < 0.4 * errors[:, ~counts].std()
    np.testing.assert_allclose(found.mean_errors, errors @ means, atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
def test_any_size_of_number(bits):
    sizes = np.float32([[1e-30], [1e-7], [1e30], [1], [1], [0]])
    numbers = normal(6, 64) * sizes
    numbers[3], numbers[4] = 5, -5
    assert (abs(decoded(rounded(numbers, bits), 64) - numbers) <= 0.4 * sizes).all()
    for spoilt in np.nan, np.inf, -np.inf:
        numbers[1, 9] = spoilt
        assert rounded(numbers, bits) is None
