"""Quantises the large float matrices of a model, for the setting `weights`. It needs no data."""

from dataclasses import replace
from functools import partial

import numpy as np

from devices.kernel.dtypes import F32, I8, U8, Array, is_float
from devices.kernel.formats import Codes, Plain, packed_fields
from devices.kernel.symbolic import estimate
from devices.system.mappings import drop_pages
from engine.graph.nodes import Block, Node
from engine.graph.value import Value
from engine.passes.editing import constant_from
from engine.passes.indexing import is_matrix_product
from engine.passes.weights.find_format import (
    encoded,
    encoding_of,
    fixed_shape,
    name_of,
)

FORMATS = {"int8": Codes(8, 0, 0), "int4": Codes(4, 32, 8)}
#: Smaller matrices take little time or memory, and are often the most sensitive.
_FEWEST_ELEMENTS, _SHORTEST_SIDE = 1 << 16, 32
#: How many weights are float32 at once.
_ELEMENTS_AT_ONCE = 1 << 20


def quantise_weights(block: Block, format: Codes, made: dict[Value, Value]) -> Block:
    """`made` remembers the constants that were quantised, for products that share one."""
    return replace(block, nodes=tuple(_quantised(node, format, made) for node in block.nodes))


def is_large(weights: Value) -> bool:
    *_, k, n = fixed_shape(weights)
    return min(k, n) >= _SHORTEST_SIDE and k * n >= _FEWEST_ELEMENTS


def _quantised(node: Node, format: Codes, made: dict[Value, Value]) -> Node:
    if not is_matrix_product(node) or not node.inputs[1].known or node.output.dtype != F32:
        return node
    rows, weights, *choices = node.inputs
    shape = fixed_shape(weights)
    if not is_large(weights):
        return node
    if weights not in made:
        encoding = encoding_of(node)
        if not encoding or not isinstance(encoding.format, Plain):
            return node
        (numbers,), length = encoding.parts, estimate(encoding.at.extent)
        step = max(_ELEMENTS_AT_ONCE // length, 1)
        pieces = []
        for first in range(0, len(numbers), step):
            pieces.append(_rounded(numbers[first : first + step], format))
            if numbers.flags.c_contiguous or first + step >= len(numbers):
                drop_pages([numbers])
        parts = [np.concatenate(each) for each in zip(*pieces)]
        if not is_float(numbers.dtype) or not np.isfinite(parts[1]).all():
            return node
        build = partial(encoded(format, parts, length).as_weights, shape, 1, name_of(weights))
        made[weights] = constant_from(build)
    op = replace(node.op, arithmetic="int8")  # type: ignore[call-arg]
    return replace(node, op=op, inputs=(rows, made[weights], *choices))


def _rounded(numbers: Array, format: Codes) -> tuple[Array, Array]:
    """The codes and the scales of some rows."""
    size = format.block or numbers.shape[1]
    padded = np.pad(numbers.astype(F32, order="C"), [(0, 0), (0, -numbers.shape[1] % size)])
    blocks = padded.reshape(len(numbers), -1, size)
    least, greatest = blocks.min(2), blocks.max(2)
    if format.bits == 8:
        scales = np.maximum(greatest, -least) / 127
    else:  # The largest weight, with its sign, gets the one code that has no opposite.
        scales = np.where(greatest > -least, greatest, least) / -8
    with np.errstate(all="ignore"):
        steps = np.rint(blocks / np.where(scales == 0, 1, scales)[..., None]).reshape(padded.shape)
        if format.bits == 8:
            return steps.astype(I8), scales
        return packed_fields((steps.clip(-8, 7) + 8).astype(U8), 4), scales
