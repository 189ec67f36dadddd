"""Chooses each next token: here, with no sort of the whole vocabulary, or by steering a step that
chooses on its device. The same draws give the same tokens either way."""

import math
from collections.abc import Sequence

import numpy as np

from devices.kernel.dtypes import F64, U8, Array
from engine.errors import RunError
from engine.generation.options import Options
from engine.graph.sampling import COLDEST, PARAMETERS, RANKED, SEEN, SamplingParameters

_ALL_TOKENS = 1 << 29


class Sampler:
    """For one text. The order is penalty, temperature, top-k, top-p and min-p."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        #: The tokens that the penalty applies to, if there is one.
        self.seen = np.unique(prompt) if options.repetition_penalty != 1 else None
        samples = options.samples and options.temperature > 0 and options.top_k != 1
        self._random = np.random.default_rng(options.seed) if samples else None

    def choose(self, logits: Array) -> int:
        logits = logits.astype(np.float32, copy=self.seen is not None)
        if self.seen is not None:
            seen, penalty = logits[self.seen], self._options.repetition_penalty
            logits[self.seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        token = int(logits.argmax())  # A NaN wins, and so is seen.
        best = float(logits[token])
        if self._random is not None and math.isfinite(best):
            tokens, weights = candidates(logits, self._options)
            sums = np.cumsum(weights, dtype=np.float64)
            token = int(tokens[np.searchsorted(sums, self._random.random() * sums[-1], "right")])
        return self.accept(token, best)

    def accept(self, token: int, best: float) -> int:
        """Notes a token that was chosen among logits of which `best` was the greatest."""
        if not math.isfinite(best):
            raise RunError(f"the model gave a logit of {best}")
        if self.seen is not None and token not in self.seen:
            self.seen = np.append(self.seen, token)
        return token

    def controls(self) -> SamplingParameters:
        """For the next token. It uses up a draw."""
        options = self._options
        if self._random is None:
            return SamplingParameters(options.repetition_penalty)
        filters = options.temperature, options.top_p, options.min_p
        return SamplingParameters(options.repetition_penalty, *filters, self._random.random())

    @property
    def ranked(self) -> int:
        """How many of the likeliest tokens the filters must see in order."""
        if self._random is None:
            return 0
        return min(self._options.top_k, _ALL_TOKENS) or _ALL_TOKENS * (self._options.top_p < 1)


def sampling_inputs(samplers: Sequence[Sampler]) -> dict[str, Array]:
    """The feed that makes a step choose for these, which have the same options."""
    seen = [(row, each.seen) for row, each in enumerate(samplers) if each.seen is not None]
    # A power of two, so that the step's sizes seldom change.
    width = max((1 << int(tokens.max()).bit_length() for _, tokens in seen), default=0)
    bits = np.zeros((len(samplers), width), bool)
    for row, tokens in seen:
        bits[row, tokens] = True
    return {
        PARAMETERS.name: np.array([each.controls() for each in samplers], F64),
        SEEN.name: np.packbits(bits, axis=1, bitorder="little"),
        RANKED.name: np.empty((0, samplers[0].ranked), U8),
    }


def candidates(logits: Array, options: Options) -> tuple[Array, Array]:
    """The tokens that pass the filters, with weights in proportion to their probabilities."""
    if 0 < options.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
        logits = logits[tokens]
    else:
        tokens = np.arange(len(logits))
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - logits.max()) / max(options.temperature, COLDEST))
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
