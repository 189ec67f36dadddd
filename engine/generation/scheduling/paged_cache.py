"""The paged KV cache: each sequence has a block table, and one flat step serves them all."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from devices.device import Poll
from devices.kernel.dtypes import I32, U8, Array
from devices.kernel.kernels import PAGE
from engine.generation.requests import Request
from engine.generation.sampling import sampling_inputs
from engine.generation.scheduling.kv_cache import Chunk, KVCache
from engine.graph import paging
from engine.runtime.streams.page_pools import PagePools
from memory import BlockAllocator, BlockStats, BlockTable, OutOfMemoryError

#: A request is admitted with room for this much of its reply, so that few have to give way.
_ROOM_AHEAD = 4 * PAGE
#: Up to here, the buckets of a GPU's steps are powers of two, and then multiples.
_BUCKET = 32


class PagedCache(KVCache):
    most_sequences = 256

    def __init__(self, pools: PagePools, is_on_gpu: bool) -> None:
        self._pools, self._is_on_gpu = pools, is_on_gpu
        self.token_cost = 0.05 if is_on_gpu else 0.25
        self.clear()

    def clear(self) -> None:
        pools = self._pools
        pools.release()
        # A GPU computes part of a page again sooner than it copies one of every pool.
        copy = None if self._is_on_gpu else pools.copy
        self._blocks = BlockAllocator(PAGE, pools.limit, pools.cache_limit, pools.grow, copy)
        self._tables: dict[Request, BlockTable] = {}

    def admit(self, request: Request) -> int | None:
        tokens, most = request.tokens, self._blocks.limit * PAGE
        length = max(min(len(tokens) + request.most_steps(_ROOM_AHEAD), most), len(tokens))
        # The last token is left, to give logits.
        if (table := self._blocks.allocate(tokens[:-1], length, request.salt)) is None:
            return None
        self._tables[request] = table
        return table.length

    def reserve(self, request: Request, length: int) -> bool:
        fits = length <= paging.LONGEST_CONTEXT
        return fits and self._blocks.reserve(self._tables[request], length)

    def commit(self, request: Request, length: int) -> None:
        self._blocks.commit(self._tables[request], request.tokens, length)

    def release(self, request: Request) -> None:
        self._blocks.free(self._tables.pop(request), request.tokens)

    def refusal(self, length: int) -> Exception | None:
        pages, nbytes = -(-length // PAGE), self._pools.page_bytes.total()
        limit = min(self._blocks.limit, paging.LONGEST_CONTEXT // PAGE)
        if pages <= limit:
            return None
        error = OutOfMemoryError(pages * nbytes, 0, limit * nbytes)
        error.advice = (
            f"The KV cache holds {limit * PAGE:,} tokens, and this text has {length:,}. "
            "Raise kv_cache_limit, or max_shapes for a model that overflows."
        )
        return error

    def will_cache(self, other: Request, request: Request) -> bool:
        end = other.cached - other.cached % PAGE + PAGE
        is_ahead = end <= min(len(other.tokens), len(request.tokens) - 1)
        return (
            is_ahead and other.salt == request.salt and other.tokens[:end] == request.tokens[:end]
        )

    def stats(self) -> BlockStats:
        return self._blocks.stats()

    def run(self, chunks: Sequence[Chunk], poll: Poll) -> list[Array]:
        tokens: list[tuple[int, int, int]] = []
        sequences: list[list[int]] = []
        rows: list[int] = []
        for request, ids, wanted in chunks:
            blocks, end = self._tables[request].blocks, request.cached + len(ids)
            sequences.append([len(tokens), len(ids), *blocks[: -(-end // PAGE)]])
            tokens += [
                (token, at, blocks[at // PAGE] * PAGE + at % PAGE)
                for at, token in enumerate(ids, request.cached)
            ]
            rows += range(len(tokens) - wanted, len(tokens))
        longest, width = max(len(chunk.tokens) for chunk in chunks), max(map(len, sequences))
        feed: dict[str, Array] = {}
        if self._is_on_gpu:
            longest = _fill_buckets(tokens, sequences, rows, longest)
            width = paging.TABLE_START + _power_of_two(width - paging.TABLE_START)
            samplers = [chunk.request.sampler for chunk in chunks for _ in range(chunk.rows)]
            feed = sampling_inputs(samplers, len(rows))
        feed[paging.TOKENS.name] = np.array(tokens, I32)
        feed[paging.SEQUENCES.name] = np.array([s + [0] * (width - len(s)) for s in sequences], I32)
        feed[paging.ROWS.name] = np.array(rows, I32)
        feed[paging.LONGEST.name] = np.empty((0, longest), U8)
        results = self._pools.run(feed, poll)
        results = results if self._is_on_gpu else results[:, 0]
        ends = accumulate((chunk.rows for chunk in chunks), initial=0)
        return [results[start:stop] for start, stop in pairwise(ends)]


def _fill_buckets(
    tokens: list[tuple[int, int, int]], sequences: list[list[int]], rows: list[int], longest: int
) -> int:
    """Pads a step to one of a few sizes, each of which gets a CUDA graph. Gives its `longest`."""
    count, bucket = len(tokens), _bucket(len(tokens))
    tokens += [(0, 0, -1)] * (bucket - count)
    rows += [0] * ((bucket if longest == 1 else _bucket(len(rows))) - len(rows))
    if longest == 1:
        sequences += [[first, 1] for first in range(count, bucket)]
        return 1
    sequences.append([count, bucket - count])
    sequences += [[0, 0]] * (_bucket(len(sequences)) - len(sequences))
    return bucket


def _bucket(count: int) -> int:
    return _power_of_two(count) if count <= _BUCKET else count + -count % _BUCKET


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
