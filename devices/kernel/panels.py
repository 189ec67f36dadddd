"""Packs a GEMM's constant weights into panels for its microkernel, whatever their format."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from devices.kernel.dtypes import F32, I16, I32, Array
from devices.kernel.symbolic import Dim, flatten

#: The size of a cache line. Vector loads that straddle two run at half speed.
LINE_BYTES = 64
#: What Winograd's minimal filtering does to three weights, by the side of its patch of output.
_FILTERS = {
    2: [(1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)],
    4: [
        (1 / 4, 0, 0),
        *((-1 / 6, -x / 6, -x * x / 6) for x in (1, -1)),
        *((1 / 24, x / 24, x * x / 24) for x in (2, -2)),
        (0, 0, 1),
    ],
}


@dataclass(frozen=True)
class Panels:
    """Each part goes from `[group, column, item]` to `[group, panel, run, width, items in a run]`.

    So the columns of a panel lie side by side, and a tile reads a panel from end to end. Only the
    first part has runs of more than one item, and its items are padded to a multiple of `granule`.
    With a `patch`, the weights of a 3x3 window are first transformed for Winograd's filtering.
    With `spills`, signed bytes are followed by one more part: see `spilled`.
    With `totals`, that part has the sum of each column's bytes, as one int32.
    """

    width: int
    run: int = 1
    granule: int = 1
    patch: int = 0
    spills: bool = False
    totals: bool = False

    def shape(self, part: int, groups: int, columns: int, items: int) -> tuple[int, ...]:
        run, granule = (self.run, max(self.granule, self.run)) if part == 0 else (1, 1)
        runs = -(-items // granule) * granule // run
        return groups, -(-columns // self.width), runs, self.width, run

    def offset(self, packed: tuple[int, ...], group: Dim, column: Dim, item: Dim) -> Dim:
        """Where an item lies in a part of the shape `packed`."""
        *_, width, run = packed
        return flatten((group, column // width, item // run, column % width, item % run), packed)

    def pack(
        self, part: int, array: Array, copy: Callable[[Array, Array], None] = np.copyto
    ) -> Array:
        """`array` may have any strides. Padding is zero."""
        if self.patch:
            array = _filtered(array, self.patch)
        packed = _aligned_zeros(self.shape(part, *array.shape), array)
        (groups, columns, items), run = array.shape, packed.shape[-1]
        if items % run:
            array = np.pad(array, [(0, 0), (0, 0), (0, -items % run)])
        # A run is moved as one number, which NumPy does many times as fast as its items.
        word = np.dtype(f"u{run * array.itemsize}")
        words = (array if run == 1 else np.ascontiguousarray(array)).view(word)
        target = packed.view(word)[:, :, : words.shape[2], :, 0]
        whole, rest = divmod(columns, self.width)
        panels = words[:, : columns - rest].reshape(groups, whole, self.width, words.shape[2])
        copy(target[:, :whole], panels.swapaxes(2, 3))
        if rest:
            target[:, whole, :, :rest] = words[:, columns - rest :].swapaxes(1, 2)
        return packed


def overflowing(codes: Array) -> Array:
    """For each pair of signed bytes along the last axis: could its products with unsigned bytes
    add up to more than an int16 holds?"""
    found: Array = abs(codes[..., 0:-1:2].astype(I16) + codes[..., 1::2]) > 128
    return found


def spilled(packed: Array) -> Array:
    """Takes the second byte of each overflowing pair out of packed runs of four, and lists them.

    The int32 list starts with the place where each panel's records begin, and where the last ends.
    A record is the number of a run, and a word for each column that holds what was taken from it.
    """
    runs = packed.reshape(-1, *packed.shape[2:])
    taken = overflowing(runs)
    panels, numbers = np.nonzero(taken.any((2, 3)))
    words = np.zeros((len(panels), *runs.shape[2:]), packed.dtype)
    words[..., 1::2] = runs[panels, numbers, :, 1::2] * taken[panels, numbers]
    runs[panels, numbers] -= words
    records = np.column_stack([numbers, words.view(I32)[..., 0]])
    starts = len(runs) + 1 + np.searchsorted(panels, range(len(runs) + 1)) * records.shape[1]
    return np.concatenate([starts, records.ravel()]).astype(I32)


def _filtered(weights: Array, patch: int) -> Array:
    """Integers stay whole, by being four times too large."""
    (_, columns, items), both = weights.shape, np.kron(_FILTERS[patch], _FILTERS[patch])
    both = both.astype(F32) if weights.dtype == F32 else (4 * both).astype(I16)
    transformed: Array = np.einsum("pt,ntk->npk", both, weights.reshape(columns, 9, items // 9))
    return transformed.reshape(1, columns, -1)


def _aligned_zeros(shape: tuple[int, ...], like: Array) -> Array:
    nbytes = int(np.prod(shape)) * like.itemsize
    block = np.zeros(nbytes + LINE_BYTES, np.uint8)
    start = -block.ctypes.data % LINE_BYTES
    return block[start : start + nbytes].view(like.dtype).reshape(shape)
