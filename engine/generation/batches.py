"""Texts of different lengths in one stream, so that a step reads the weights once for all."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from engine.errors import InputError
from engine.generation.decoder import Decoder, KVCache
from engine.generation.sampling import Sampler

#: The side of the cache on which a shorter text has its padding.
Padding = Literal["left", "right"]

_POSITIONS = -2


def padding_of(decoder: Decoder) -> Padding | None:
    """What the model needs, or None if it cannot tell samples' lengths apart.

    GroupQueryAttention writes each sample where its mask ends, and a Concat writes all at the end
    of the cache. No port shows which it is, so this masks a position and sees if it is written.
    """
    ids, stream = decoder.ports["input_ids"], decoder.stream()
    if "attention_mask" not in decoder.ports or (ids.shape and isinstance(ids.shape[0], int)):
        return None
    for length in range(1, 3):
        decoder.step(stream, np.array([[0]]), np.ones((1, length), np.int64))
    before = stream.state
    decoder.step(stream, np.array([[1]]), np.array([[1, 0, 1]]))
    try:
        stream.rewind(2)
    except InputError:
        return None
    after = stream.state
    if not all(np.array_equal(before[name], after[name], equal_nan=True) for name in before):
        return "right"
    is_usual = all(x.shape[0] == 1 and x.shape[_POSITIONS] == 2 for x in before.values())
    return "left" if is_usual and "position_ids" in decoder.ports else None


class Batch:
    def __init__(self, decoder: Decoder, padding: Padding) -> None:
        self._decoder, self._padding, self._stream = decoder, padding, decoder.stream()
        #: Each sample's tokens are at `start` to `start + length` of the cache.
        self._starts: list[int] = []
        self._lengths: list[int] = []

    def add(self, cache: KVCache) -> None:
        self._stream.put(len(self._lengths), cache.stream)
        self._starts.append(0)
        self._lengths.append(len(cache.tokens))

    def remove(self, sample: int) -> None:
        """The last sample takes its place."""
        order = list(range(len(self._lengths)))
        for each in order, self._starts, self._lengths:
            each[sample] = each[-1]
            each.pop()
        if order:
            self._stream.select(order)
        else:
            self._stream.reset()

    def step(self, tokens: Sequence[int], samplers: Sequence[Sampler]) -> list[int]:
        """Appends a token to each sample, and chooses the next."""
        self._align()
        self._lengths = [length + 1 for length in self._lengths]
        at = np.arange(max(self._lengths)) - np.array(self._starts)[:, None]
        mask = (at >= 0) & (at < np.array(self._lengths)[:, None])
        ids = np.array(tokens)[:, None]
        return self._decoder.step(self._stream, ids, mask.astype(np.int64), samplers)

    def _align(self) -> None:
        """After samples came or went, makes the cache as long as the longest, and pads it."""
        longest = max(self._lengths)
        starts = [(longest - length) * (self._padding == "left") for length in self._lengths]
        if starts != self._starts:
            state = self._stream.state
            for array in state.values():
                for sample, old, new in zip(array, self._starts, starts):
                    sample[...] = np.roll(sample, new - old, _POSITIONS)
            self._stream.reset(state)
            self._starts = starts
        if self._stream.length > longest:
            self._stream.rewind(longest)
