"""Times callers who each ask a generator for one text, all at once."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import engine

#: Greedy to the last token. Drafts are off, since a reply to random tokens soon repeats itself.
PLAIN_DECODING: dict[str, Any] = {
    "temperature": 0,
    "stop_tokens": (),
    "prompt_lookup_num_tokens": 0,
}


class Service(NamedTuple):
    """A pause is the time from one token of a reply to its next."""

    tokens_per_second: float
    #: From when the last caller has its first token.
    decoding_tokens_per_second: float
    median_first_token_seconds: float
    longest_first_token_seconds: float
    median_pause_seconds: float
    longest_pause_seconds: float


def random_prompts(
    count: int, shared: int, own: int, vocabulary: int, random: np.random.Generator
) -> list[list[int]]:
    prefix = random.integers(vocabulary, size=shared).tolist()
    return [prefix + random.integers(vocabulary, size=own).tolist() for _ in range(count)]


def serve(generator: engine.Generator, prompts: Sequence[list[int]], new_tokens: int) -> Service:
    replies = [
        generator.tokens(ids, max_new_tokens=new_tokens, **PLAIN_DECODING) for ids in prompts
    ]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(replies)) as callers:
        try:
            stamps = list(callers.map(lambda r: [time.perf_counter() - start for _ in r], replies))
        finally:
            for reply in replies:
                reply.close()
    firsts, every = [own[0] for own in stamps], np.concatenate(stamps)
    pauses = np.concatenate([np.diff(own) for own in stamps]).tolist() or [0.0]
    decoding = float((every > max(firsts)).sum() / (every.max() - max(firsts) or 1))
    waits = (float(summary(each)) for each in (firsts, pauses) for summary in (np.median, np.max))
    return Service(float(len(every) / every.max()), decoding, *waits)
