"""The block allocator of a paged KV cache. It knows block numbers and tokens, but no memory.

A block is *cached* under a hash of all the tokens before it, so sequences that start alike share
it. A cached block never changes: a sequence that would write to one gets a copy. Those that nobody
uses are evicted when their room is needed, the least recently used first.

It is for one thread at a time.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

Tokens = tuple[int, ...]


@dataclass(eq=False)
class BlockTable:
    """One sequence's blocks, in order. They hold the first `length` of its tokens."""

    blocks: list[int] = field(default_factory=list)
    length: int = 0
    #: For each full block and the one after them, the hash of what comes before it.
    hashes: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class BlockStats:
    """Counts of blocks. `capacity` is the sum of the other three."""

    capacity: int
    used: int
    cached: int
    free: int


class BlockAllocator:
    """A pool of blocks of `size` tokens, which doubles on demand up to `limit` blocks.

    It grows only to `cache_limit` for the sake of blocks that nobody uses. Its owner has the
    memory: `grow(capacity)` makes at least that much and says how much, or raises MemoryError;
    `copy(source, target)` copies a block. With no `copy`, a prefix ends on a whole block.
    """

    def __init__(
        self,
        size: int,
        limit: int,
        cache_limit: int | None = None,
        grow: Callable[[int], int] = lambda capacity: capacity,
        copy: Callable[[int, int], None] | None = None,
    ) -> None:
        self.size, self.limit, self.capacity = size, limit, 0
        self._cache_limit = limit if cache_limit is None else min(cache_limit, limit)
        self._grow, self._copy = grow, copy
        self.clear()

    def clear(self) -> None:
        """Frees every block. No table from before may be used again."""
        self._free = list(reversed(range(self.capacity)))
        self._references: dict[int, int] = {}
        #: The cached blocks that nobody uses, the next to be evicted first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        #: Each cached block's hash and tokens; and by hash, the tokens and blocks, sorted.
        self._contents: dict[int, tuple[bytes, Tokens]] = {}
        self._following: dict[bytes, list[tuple[Tokens, int]]] = {}

    def stats(self) -> BlockStats:
        return BlockStats(self.capacity, len(self._references), len(self._idle), len(self._free))

    def allocate(self, prefix: Sequence[int], length: int, salt: bytes = b"") -> BlockTable | None:
        """A table with room for `length` tokens, or None if there is none for now.

        It holds as much of `prefix` as is cached with the same `salt`.
        """
        table = BlockTable(hashes=[blake2b(salt, digest_size=16, person=b"salt").digest()])
        while True:
            wanted = tuple(prefix[table.length : table.length + self.size])
            shared, block = self._longest_match(table.hashes[-1], wanted)
            if shared < self.size:
                break
            self._use(block)
            table.blocks.append(block)
            table.length += shared
            table.hashes.append(_chained(table.hashes[-1], wanted))
        # The end of a text that is now continued needs no copy, unless another sequence has it.
        if shared and block in self._idle and shared == len(self._contents[block][1]):
            self._use(block)
            self._forget(block)
            table.blocks.append(block)
            table.length, shared = table.length + shared, 0
        if not self.reserve(table, length):
            self.free(table, prefix)
            return None
        if shared and self._copy:
            # Making room may have evicted it, but nothing has been written to it since.
            if block != (own := table.blocks[table.length // self.size]):
                self._copy(block, own)
            table.length += shared
        return table

    def reserve(self, table: BlockTable, length: int) -> bool:
        """Makes room for `length` tokens in all, or else changes nothing."""
        if (count := -(-length // self.size) - len(table.blocks)) <= 0:
            return True
        needed = len(self._references) + count
        if needed > self.limit:
            return False
        if count > len(self._free) and self.capacity < max(needed, self._cache_limit):
            wanted = max(needed, min(needed + len(self._idle), self._cache_limit))
            self._enlarge(min(1 << (wanted - 1).bit_length(), self.limit), needed)
        if needed > self.capacity:
            return False
        for _ in range(count):
            block = self._free.pop() if self._free else self._evicted()
            self._references[block] = 1
            table.blocks.append(block)
        return True

    def commit(self, table: BlockTable, tokens: Sequence[int], length: int) -> None:
        """Notes that the table now holds the first `length` of `tokens`."""
        for number in range(table.length // self.size, length // self.size):
            held = tuple(tokens[number * self.size : (number + 1) * self.size])
            self._cache(table.blocks[number], table.hashes[-1], held)
            table.hashes.append(_chained(table.hashes[-1], held))
        table.length = length

    def free(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Its blocks stay cached. The last go first, since a prefix is of use without them."""
        full, rest = divmod(table.length, self.size)
        if rest:
            held = tuple(tokens[table.length - rest : table.length])
            self._cache(table.blocks[full], table.hashes[-1], held)
        while table.blocks:
            block = table.blocks.pop()
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block in self._contents:
                    self._idle[block] = None
                else:
                    self._free.append(block)
        table.length = 0

    def _enlarge(self, wanted: int, needed: int) -> None:
        """If there is no memory for `wanted`, it tries halfway there, and then what is needed."""
        for capacity in dict.fromkeys([wanted, (wanted + needed) // 2, needed]):
            if capacity <= self.capacity:
                break
            try:
                made = self._grow(capacity)
            except MemoryError:
                self._cache_limit = 0
            else:
                self._free[:0] = reversed(range(self.capacity, made))
                self.capacity = made
                break

    def _longest_match(self, before: bytes, tokens: Tokens) -> tuple[int, int]:
        """How many of the tokens a cached block starts with, at most, and that block."""
        blocks = self._following.get(before, [])
        at = bisect_left(blocks, (tokens,))
        neighbours = blocks[max(at - 1, 0) : at + 1]
        return max(((common_length(held, tokens), b) for held, b in neighbours), default=(0, 0))

    def _cache(self, block: int, before: bytes, tokens: Tokens) -> None:
        """Where another block has the same tokens, that one counts as used in its place."""
        shared, other = self._longest_match(before, tokens)
        if shared < len(tokens):
            blocks = self._following.setdefault(before, [])
            blocks.insert(bisect_left(blocks, (tokens,)), (tokens, block))
            self._contents[block] = before, tokens
        elif other in self._idle:
            self._idle.move_to_end(other)

    def _forget(self, block: int) -> None:
        before, tokens = self._contents.pop(block)
        blocks = self._following[before]
        del blocks[bisect_left(blocks, (tokens, block))]
        if not blocks:
            del self._following[before]

    def _use(self, block: int) -> None:
        self._idle.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1

    def _evicted(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self._forget(block)
        return block


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """That of the prefix that two sequences share."""
    if a == b:
        return len(a)
    return next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _chained(before: bytes, tokens: Tokens) -> bytes:
    """The hash is cryptographic, so that no prompt can be made to read another's blocks."""
    return blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()
