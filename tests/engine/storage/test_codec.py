"""Records survive being written, and only listed types can be read."""

import ml_dtypes
import numpy as np
import pytest

from devices.kernel.symbolic import symbol
from engine.errors import ModelError, UnsupportedError
from engine.graph.types import TensorType
from engine.storage.codec import decode, encode


def test_plain_values_keep_their_types():
    values = (
        0,
        False,
        1,
        True,
        -3,
        1 << 70,
        -0.0,
        float("inf"),
        "é\0",
        b"\xff",
        None,
        [1],
        (True,),
        (1,),
    )
    assert repr(decode(encode(values))) == repr(values)


@pytest.mark.parametrize(
    "dtype", [bool, np.int64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 2)])
def test_arrays_come_back_equal_and_aligned(dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape).T
    again = decode(encode(array))
    assert (again.dtype, again.shape, again.tolist()) == (array.dtype, array.shape, array.tolist())
    assert again.ctypes.data % 64 == 0


def test_symbolic_records():
    declared = TensorType(np.dtype("float32"), (2 * symbol('a"b') // 3 + 1, 4))
    assert decode(encode(declared)) == declared


def test_depth_takes_no_stack():
    nested = ()
    for _ in range(5000):
        nested = (nested,)
    again, depth = decode(encode(nested)), 0
    while again:
        again, depth = again[0], depth + 1
    assert depth == 5000


def test_other_types_are_neither_written_nor_read():
    with pytest.raises(UnsupportedError, match="cannot be saved"):
        encode(print)
    for tag in "os.system", "graph.replace":
        with pytest.raises(ModelError, match="unknown type"):
            decode(b'{"records":{"%s":[]},"rows":[]}' % tag.encode())
