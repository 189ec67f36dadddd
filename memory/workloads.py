"""Built-in workloads: the unplanned requests of a small transformer, in five kinds of use."""

import random
from collections.abc import Callable, Iterable

from memory.trace import Trace

# One trace for each thread; they run at the same time.
Workload = tuple[Trace, ...]

_LAYERS = 6
_HEADS = 12
_TOKEN_BYTES = 384 * 4
_VOCABULARY_BYTES = 30_000 * 4


class _Script:
    """Writes a trace."""

    def __init__(self) -> None:
        self.events: list[int] = []
        self._count = 0

    def step(self, nbytes: int, *consumed: int) -> int:
        """Allocate an operation's result, then free the operands that it used last."""
        self.events.append(nbytes)
        self._count += 1
        self.free(*consumed)
        return self._count

    def free(self, *blocks: int) -> None:
        self.events.extend(-block for block in blocks)

    def layer(self, hidden: int, tokens: int, context: int) -> int:
        """One transformer layer, whose `tokens` attend to `context` positions."""
        state = tokens * _TOKEN_BYTES
        query, key, value = (self.step(state) for _ in range(3))
        scores = self.step(_HEADS * tokens * context * 4, query, key)
        weights = self.step(_HEADS * tokens * context * 4, scores)
        attended = self.step(state, weights, value)
        normalised = self.step(state, attended, hidden)
        expanded = self.step(4 * state)
        return self.step(state, expanded, normalised)


def _encode(lengths: Iterable[int]) -> Trace:
    script = _Script()
    held: list[int] = []
    for length in lengths:
        hidden = script.step(length * _TOKEN_BYTES)
        for _ in range(_LAYERS):
            hidden = script.layer(hidden, length, length)
        # A caller's loop drops one output only when it is handed the next.
        script.free(*held)
        held = [hidden]
    script.free(*held)
    return Trace(tuple(script.events))


def _random_lengths(runs: int, seed: int) -> Trace:
    generator = random.Random(seed)
    return _encode(generator.randint(8, 512) for _ in range(runs))


def _decode(steps: int) -> Trace:
    script = _Script()
    caches = [script.step(0) for _ in range(2 * _LAYERS)]
    for context in range(1, steps + 1):
        hidden = script.step(_TOKEN_BYTES)
        for layer in range(_LAYERS):
            for index in (2 * layer, 2 * layer + 1):
                caches[index] = script.step(context * _TOKEN_BYTES, caches[index])
            hidden = script.layer(hidden, 1, context)
        script.free(script.step(_VOCABULARY_BYTES, hidden))
    script.free(*caches)
    return Trace(tuple(script.events))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "fixed": lambda: (_encode([128] * 100),),
    "random": lambda: (_random_lengths(200, seed=0),),
    "decode": lambda: (_decode(256),),
    "spike": lambda: (_encode([64] * 40 + [1024] + [64] * 60),),
    "threads": lambda: tuple(_random_lengths(25, seed) for seed in range(8)),
}
