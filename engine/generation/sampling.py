"""Chooses each next token from the logits. It never sorts the whole vocabulary."""

import math
from collections.abc import Sequence

import numpy as np

from devices.kernel.dtypes import Array
from engine.errors import RunError
from engine.generation.options import Options


class Sampler:
    """For one text. The order is penalty, temperature, top-k, top-p and min-p."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._seen = np.unique(prompt) if options.repetition_penalty != 1 else None
        samples = options.samples and options.temperature > 0 and options.top_k != 1
        self._random = np.random.default_rng(options.seed) if samples else None

    def choose(self, logits: Array) -> int:
        logits = logits.astype(np.float32, copy=self._seen is not None)
        if self._seen is not None:
            seen, penalty = logits[self._seen], self._options.repetition_penalty
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        token = int(logits.argmax())  # A NaN wins, and so is seen.
        if not math.isfinite(logits[token]):
            raise RunError(f"the model gave a logit of {logits[token]}")
        if self._random is not None:
            tokens, weights = candidates(logits, self._options)
            sums = np.cumsum(weights, dtype=np.float64)
            token = int(tokens[np.searchsorted(sums, self._random.random() * sums[-1], "right")])
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token


def candidates(logits: Array, options: Options) -> tuple[Array, Array]:
    """The tokens that pass the filters, with weights in proportion to their probabilities."""
    if 0 < options.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
        logits = logits[tokens]
    else:
        tokens = np.arange(len(logits))
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - logits.max()) / max(options.temperature, 1e-30))
    total = float(weights.sum(dtype=np.float64))
    # All the tokens below this weight add up to less than what top-p cuts off.
    least = max(options.min_p, (1 - options.top_p) * total / len(weights))
    if least > 0:
        kept = np.flatnonzero(weights >= min(least, 1))
        tokens, weights = tokens[kept], weights[kept]
    if options.top_p < 1:
        order = np.argsort(-weights)
        sums = np.cumsum(weights[order], dtype=np.float64)
        kept = np.sort(order[: np.searchsorted(sums, options.top_p * total) + 1])
        tokens, weights = tokens[kept], weights[kept]
    return tokens, weights
