"""How a generator and its flat step hand tokens and pages to each other.

A flat step takes the new tokens of many sequences end to end, with no padding. For each it computes
what the decoder would for a batch of one with that one token. The function, `STEP`, takes any
sampling ports, then `PORTS`, and then the pools. It gives the logits of `ROWS`, and the pools.

A **pool** is `[pages, heads, PAGE, size]`. It stands for one of the decoder's caches, has its name,
and is written in place. An int8 pool is followed by one of scales. Kernels trust `PORTS`.
"""

from typing import NamedTuple

from devices.kernel.dtypes import I32, U8
from engine.graph.ports import Port

#: For each token its id, its position, and its slot: `PAGE` times its page, plus its place there.
#: A token that only fills a bucket has the slot -1, and is not written.
TOKENS = Port("(tokens)", "tensor(int32)", I32, ("(token count)", 3))
#: For each sequence its first token, the count of its tokens, and then its block table.
SEQUENCES = Port("(sequences)", "tensor(int32)", I32, ("(sequence count)", "(table width)"))
TABLE_START = 2
#: The tokens whose logits are wanted.
ROWS = Port("(rows)", "tensor(int32)", I32, ("(row count)",))
#: Empty. No sequence has more tokens in the step than its second size.
LONGEST = Port("(longest)", "tensor(uint8)", U8, (0, "(longest count)"))
PORTS = TOKENS, SEQUENCES, ROWS, LONGEST

PAGES = "(page count)"
#: The name of a pool of scales ends so.
SCALES = " (scales)"
#: No sequence of a flat step is longer, whatever its model allows.
LONGEST_CONTEXT = 1 << 21


class Paging(NamedTuple):
    """What a flat step is derived for."""

    #: Each input that is not carried, with its usual name, such as "attention_mask".
    roles: tuple[tuple[str, str], ...]
    logits: str
    context: int
    #: The setting `kv_cache_dtype`, and the 16-bit float that other settings round rows to, if any.
    dtype: str = "auto"
    half: str = ""
