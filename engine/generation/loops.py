"""The decode loops: for one request, and for a continuous batch of them."""

from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

from engine.generation.batches import Batch, Padding
from engine.generation.decoder import Decoder, KVCache
from engine.generation.requests import Request
from engine.runtime.compilation.shape_profile import PREFILL_CHUNK


def generate_one(decoder: Decoder, request: Request) -> Generator[Any, None, None]:
    if request.is_finished:
        return
    with decoder.kv_cache() as cache:
        items = request.advance(_prefill(cache, request))
        while not request.is_finished:
            yield from items
            items = request.advance(cache.extend([request.last_token], request.sampler))
    # The cache is back by now, even if the caller never asks for what follows the last item.
    yield from items


def generate_batch(
    decoder: Decoder, requests: Sequence[Request], size: int, padding: Padding
) -> Generator[tuple[int, Any], None, None]:
    """Each prompt is prefilled by itself, and then joins the batch in a free place."""
    waiting = deque(number for number, each in enumerate(requests) if not each.is_finished)
    batch, running = Batch(decoder, padding), list[int]()
    while waiting or running:
        if waiting and len(running) < size:
            request = requests[number := waiting.popleft()]
            with decoder.kv_cache() as cache:
                items = request.advance(_prefill(cache, request))
                if not request.is_finished:
                    batch.add(cache)
                    running.append(number)
            yield from ((number, item) for item in items)
            continue
        active = [requests[number] for number in running]
        tokens = batch.step([each.last_token for each in active], [each.sampler for each in active])
        for number, token in zip(running, tokens):
            yield from ((number, item) for item in requests[number].advance(token))
        for sample in reversed(range(len(running))):
            if requests[running[sample]].is_finished:
                batch.remove(sample)
                running[sample] = running[-1]
                running.pop()


def _prefill(cache: KVCache, request: Request) -> int:
    request.start(reused := cache.keep_prefix(request.prompt))
    # The cache grows once, while it is short, for the prompt and the start of the reply.
    room = len(request.prompt) + request.most_steps(PREFILL_CHUNK)
    return cache.extend(request.prompt[reused:], request.sampler, room)
