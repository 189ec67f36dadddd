"""GGUF's types of block. Each is rearranged, bit for bit, into the parts of one of our formats.

A function here takes blocks as rows of bytes. It gives a byte for each code, and the scales.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from devices.kernel.dtypes import F16, F32, I8, U8, Array
from devices.kernel.formats import BlockQuant, Codes, packed_fields

#: What the codes of IQ4_NL and IQ4_XS stand for; and those of MXFP4: E2M1 floats, doubled.
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
#: The bytes that are rearranged at once, which stay in the caches.
_PIECE_BYTES = 1 << 17


@dataclass(frozen=True)
class BlockType:
    elements: int
    nbytes: int
    format: Codes | BlockQuant
    read: Callable[[Array], tuple[Array, ...]]

    def parts(self, rows: Array) -> list[Array]:
        """From rows of bytes, each a whole number of blocks."""
        blocks, step, pieces = rows.reshape(-1, self.nbytes), _PIECE_BYTES // self.nbytes, []
        for first in range(0, len(blocks), step):
            codes, *scales = self.read(blocks[first : first + step])
            if isinstance(self.format, Codes):
                pieces.append([packed_fields(codes, self.format.bits), *scales])
            else:
                pieces.append(self.format.pack(codes, *scales))
        return [np.concatenate(each).reshape(len(rows), -1) for each in zip(*pieces)]


def _fields(b: Array, start: int, stop: int, bits: int, run: int) -> Array:
    """Each `run` bytes have their first fields in their lowest bits, then the next, and so on."""
    runs = np.ascontiguousarray(b[:, start:stop]).reshape(-1, run)
    # A run is moved as one item, which NumPy does many times as fast as its bytes.
    planes = [(runs >> shift & (1 << bits) - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.concatenate(planes, 1).view(U8).reshape(len(b), -1)


def _halves(b: Array, start: int, count: int = 1) -> Array:
    return np.ascontiguousarray(b[:, start : start + 2 * count]).view(F16)


def _scale_and_minimum(b: Array, start: int) -> Array:
    """The K types subtract their minimum, so its offset has the other sign."""
    signed: Array = _halves(b, start, 2) * np.array([1, -1], F16)
    return signed


def _five_bits(b: Array, start: int) -> Array:
    high = np.unpackbits(b[:, start : start + 4], axis=1, bitorder="little")
    codes: Array = _fields(b, start + 4, start + 20, 4, 16) | high << 4
    return codes


def _q2_k(b: Array) -> tuple[Array, ...]:
    return _fields(b, 16, 80, 2, 32), _scale_and_minimum(b, 80), _fields(b, 0, 16, 4, 1)


def _q3_k(b: Array) -> tuple[Array, ...]:
    subscales = _fields(b, 96, 104, 4, 8) | _fields(b, 104, 108, 2, 4) << 4
    return _fields(b, 32, 96, 2, 32) | _fields(b, 0, 32, 1, 32) << 2, _halves(b, 108), subscales


def _k_scales(b: Array) -> tuple[Array, Array]:
    """Of Q4_K and Q5_K. The last four blocks borrow the top bits of the first four's bytes."""
    own = b[:, 4:12]
    both = np.stack([own & 63, _fields(b, 12, 16, 4, 4) | own >> 6 << 4], 1)
    return _scale_and_minimum(b, 0), both.reshape(-1, 2, 2, 4).swapaxes(2, 3).reshape(-1, 16)


def _q5_k(b: Array) -> tuple[Array, ...]:
    return _fields(b, 48, 176, 4, 32) | _fields(b, 16, 48, 1, 32) << 4, *_k_scales(b)


def _q6_k(b: Array) -> tuple[Array, ...]:
    codes = _fields(b, 0, 128, 4, 64) | _fields(b, 128, 192, 2, 32) << 4
    return codes, _halves(b, 208), b[:, 192:208] ^ 128


def _iq4_xs(b: Array) -> tuple[Array, ...]:
    subscales = _fields(b, 4, 8, 4, 1) | _fields(b, 2, 4, 2, 1) << 4
    return _fields(b, 8, 136, 4, 16), _halves(b, 0), subscales


def _q8_k(b: Array) -> tuple[Array, ...]:
    return b[:, 4:260].view(I8), np.ascontiguousarray(b[:, :4]).view(F32)


def _q4(b: Array) -> tuple[Array, ...]:
    """Whatever halves there are, and then 32 codes."""
    start = b.shape[1] - 16
    return _fields(b, start, start + 16, 4, 16), _halves(b, 0, start // 2)


_Q4_K = BlockQuant(4, 32, offsets=True, superblock=256, subscale_bits=6)
_IQ4 = BlockQuant(4, 32, levels=_NON_LINEAR)
BLOCK_TYPES = {
    "Q4_0": BlockType(32, 18, Codes(4, 32, 8), _q4),
    "Q4_1": BlockType(32, 20, BlockQuant(4, 32, offsets=True), _q4),
    "Q5_0": BlockType(32, 22, BlockQuant(5, 32, 16), lambda b: (_five_bits(b, 2), _halves(b, 0))),
    "Q5_1": BlockType(
        32, 24, BlockQuant(5, 32, offsets=True), lambda b: (_five_bits(b, 4), _halves(b, 0, 2))
    ),
    "Q8_0": BlockType(32, 34, Codes(8, 32, 0), lambda b: (b[:, 2:].view(I8), _halves(b, 0))),
    "Q8_1": BlockType(32, 36, Codes(8, 32, 0), lambda b: (b[:, 4:].view(I8), _halves(b, 0))),
    "Q2_K": BlockType(256, 84, replace(_Q4_K, bits=2, block=16, subscale_bits=4), _q2_k),
    "Q3_K": BlockType(256, 110, BlockQuant(3, 16, 4, superblock=256, subscale_bits=6), _q3_k),
    "Q4_K": BlockType(256, 144, _Q4_K, lambda b: (_fields(b, 16, 144, 4, 32), *_k_scales(b))),
    "Q5_K": BlockType(256, 176, replace(_Q4_K, bits=5), _q5_k),
    "Q6_K": BlockType(256, 210, BlockQuant(6, 16, 32, superblock=256, subscale_bits=8), _q6_k),
    "Q8_K": BlockType(256, 292, Codes(8, 256, 0), _q8_k),
    "IQ4_NL": BlockType(32, 18, _IQ4, _q4),
    "IQ4_XS": BlockType(256, 136, replace(_IQ4, superblock=256, subscale_bits=6), _iq4_xs),
    "TQ2_0": BlockType(
        256, 66, Codes(2, 256, 1), lambda b: (_fields(b, 0, 64, 2, 32), _halves(b, 64))
    ),
    "MXFP4": BlockType(
        32,
        17,
        BlockQuant(4, 32, levels=_E2M1, exponents=True),
        lambda b: (_fields(b, 1, 17, 4, 16), b[:, :1]),
    ),
}
