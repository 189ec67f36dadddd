"""Random blocks of each GGUF type, and the numbers that the gguf package makes of them."""

import gguf
import numpy as np

TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
#: Where a block's float16 scales start, if not at its first byte; and the types that have two.
_SCALES_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ2_0": 64}
_WITH_MINIMUM = "Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"


def random_blocks(name, rows, length, seed=0, extreme=False):
    """Rows of bytes, and their numbers, whose deviation is about `length ** -0.5`.

    If `extreme`, the first two rows have every bit of their codes set, and clear.
    """
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng([seed, rows, length])
    elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (rows, length // elements, nbytes), np.uint8)
    if extreme:
        blocks[0], blocks[1] = 255, 0
        blocks[:2, :, 192:208] = 3  # The subscales of Q6_K
    if name == "MXFP4":
        blocks[..., 0] = random.integers(119, 123, blocks.shape[:2])
    else:
        at, count = _SCALES_AT.get(name, 0), 1 + (name in _WITH_MINIMUM)
        scales = blocks[..., at : at + 2 * count].view("f2")
        scales[...] = random.uniform(0.5, 1, scales.shape) * random.choice([-1, 1], scales.shape)
        scales[...] = scales / np.float32(gguf.dequantize(blocks[2:], kind).std() * length**0.5)
    blocks = blocks.reshape(rows, -1)
    return blocks, gguf.dequantize(blocks, kind)
