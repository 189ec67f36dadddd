"""The relative error between two values of any kind."""

import math
from typing import Any

import numpy as np

from devices.kernel.dtypes import Array, is_float
from engine.graph.types import dtype_text
from engine.values import Tagged, type_key


def difference(got: Any, wanted: Any) -> float:
    """The largest difference over the largest finite element of `wanted`.

    It is infinite if kinds, shapes or dtypes differ, or any integer, text, NaN or infinity does.
    """
    if isinstance(got, Tagged) and isinstance(wanted, Tagged):
        return difference([got.tag, *got.fields], [wanted.tag, *wanted.fields])
    if isinstance(got, dict) and isinstance(wanted, dict) and got.keys() == wanted.keys():
        return difference(np.array([got[key] for key in wanted]), np.array([*wanted.values()]))
    if isinstance(got, list) and isinstance(wanted, list) and len(got) == len(wanted):
        return max(map(difference, got, wanted), default=0.0)
    if not isinstance(got, np.ndarray) or not isinstance(wanted, np.ndarray):
        is_plain = type(got) is type(wanted) and not isinstance(got, list | dict)
        return 0.0 if is_plain and got == wanted else math.inf
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return math.inf
    if not _is_inexact(got):
        return 0.0 if np.array_equal(got, wanted) else math.inf
    got, wanted = _wide(got), _wide(wanted)
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    with np.errstate(over="ignore"):
        largest = np.abs(got[finite] - wanted[finite]).max(initial=0)
    return float(largest / (np.abs(wanted[finite]).max(initial=0) or 1))


def count_nans(value: Any) -> int:
    if isinstance(value, dict | Tagged):
        value = list(value.values() if isinstance(value, dict) else value.fields)
    if isinstance(value, list):
        return sum(count_nans(item) for item in value)
    is_number = isinstance(value, np.ndarray | np.generic | float)
    return int(np.isnan(value).sum()) if is_number and _is_inexact(np.asarray(value)) else 0


def _is_inexact(array: Array) -> bool:
    return is_float(array.dtype) or array.dtype.kind == "c"


def _wide(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel()


def type_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{dtype_text(value.dtype)}{list(value.shape)}"
    return type_key(value) + (f" of {len(value)}" if isinstance(value, list | dict) else "")
