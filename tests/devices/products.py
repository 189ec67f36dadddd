"""Builds product kernels by hand. Slot 0 has the rows, and slot 1 the weights."""

from dataclasses import replace

import numpy as np

from devices.kernel.dtypes import F32, I16
from devices.kernel.expr import load
from devices.kernel.formats import Plain
from devices.kernel.kernels import Product
from devices.kernel.product import Packing, Request, Rows, Weights, Window, windows
from devices.kernel.symbolic import flatten, var


def dense(*counters):
    return flatten(counters, [counter.extent for counter in counters])


def _product(counters, rows, offset, packed, stores):
    """Weights that are to be packed are marked by having a part."""
    element = load(1, rows.element.dtype, offset)
    weights = Weights(element, parts=(element,) * packed)
    return Product(*counters, rows, weights, "int32" if element.dtype == I16 else "float32", stores)


def matmul(batch, m, n, k, a, b, packed, stores, dtype=F32):
    return _product((batch, (m,), (), k, n), Rows(load(0, dtype, a)), b, packed, stores)


def conv(m, group, n, k, sizes, size, stride, dilation, pad, packed, stores, dtype=F32):
    taps = tuple(var(f"tap{axis}", size) for axis in range(len(sizes)))
    window = Window(*((x,) * len(sizes) for x in (stride, dilation, pad, pad)))
    rows = windows(0, dtype, sizes, window, (group, m, taps, k))
    return _product(((group,), m, taps, k, n), rows, dense(group, *taps, k, n), packed, stores)


def request_for(body, array=None):
    dtype, window = body.rows.element.dtype, body.rows.window
    groups = body.batch[0].extent if window else 1
    shape = (groups, *(counter.extent for counter in (*body.taps, body.k, body.n)))
    pixels = tuple(counter.extent for counter in body.m)
    array = np.zeros((1, 1), dtype) if array is None else array
    return Request(Plain(dtype.name), body.arithmetic, dtype, array, shape, window, pixels)


def with_packed_weights(body, array, target):
    """The body and its weights, laid out as the target wants them."""
    request = request_for(body)
    panels, arithmetic = target.layout(request)
    groups, *_, n = request.shape
    packed = panels.pack(0, np.swapaxes(array.reshape(groups, -1, n), 1, 2))
    group = body.batch[0] if groups > 1 else 0
    offset = panels.offset(packed.shape, group, body.n, dense(*body.taps, body.k))
    weights = Weights(
        None if panels.patch else load(1, array.dtype, offset),
        Packing(request.format, panels, (array.dtype.name,), (packed.shape,)),
        (load(1, array.dtype, group * packed[0].size),),
    )
    return replace(body, weights=weights, arithmetic=arithmetic), packed
