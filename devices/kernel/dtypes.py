"""Element types. They are NumPy's, with ml_dtypes for the narrow ones and `object` for strings."""

from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL, STRING = np.dtype(np.bool_), np.dtype(object)
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))

#: The types that kernels compute in. The others are stored as bits and widened when loaded.
NATIVE = frozenset({BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64})

# Importing ml_dtypes takes half a second, which a start from the cache seldom needs to spend.
if TYPE_CHECKING:
    BF16: DType
else:

    def __getattr__(name: str) -> DType:
        if name != "BF16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return dtype_named("bfloat16")


def dtype_named(name: str) -> DType:
    """The inverse of `name_of`."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    narrow: DType = np.dtype(getattr(ml_dtypes, name))
    return narrow


@cache
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy works out slowly each time."""
    return dtype.name


def is_float(dtype: DType) -> bool:
    return "float" in name_of(dtype)


def is_integer(dtype: DType) -> bool:
    return name_of(dtype).startswith(("int", "uint"))


def is_signed(dtype: DType) -> bool:
    return name_of(dtype).startswith("int")


def on_host_only(dtype: DType) -> bool:
    """Strings and complex numbers never reach a kernel."""
    return dtype.kind in "Oc"


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest finite value."""
    import ml_dtypes

    if dtype == BOOL:
        return False, True
    if is_float(dtype):
        floats = ml_dtypes.finfo(dtype)
        return float(floats.min), float(floats.max)
    integers = ml_dtypes.iinfo(dtype)
    return int(integers.min), int(integers.max)
