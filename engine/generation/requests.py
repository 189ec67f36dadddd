"""One prompt on its way to a text, and the iterator that a caller gets."""

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from engine.errors import InputError
from engine.generation.detokenizer import Detokenizer
from engine.generation.options import Options
from engine.generation.sampling import Sampler

T = TypeVar("T")

StopReason = Literal["stop_token", "stop_string", "max_new_tokens", "max_time", "context_length"]


@dataclass
class Outcome:
    """How far one prompt has come. `stop_reason` is None until its text is finished."""

    prompt_tokens: int
    #: Of the prompt's tokens, those that were in the cache already.
    reused_tokens: int = 0
    #: A stop token counts too.
    new_tokens: int = 0
    #: Until the first new token, and from that one to the latest.
    prompt_seconds: float = 0.0
    decoding_seconds: float = 0.0
    stop_reason: StopReason | None = None


class Generation(Iterator[T]):
    """An iterator that computes each item when it is asked for."""

    def __init__(self, items: Generator[T, None, None], outcomes: list[Outcome]) -> None:
        self._items = items
        #: One for each prompt.
        self.outcomes = outcomes

    @property
    def outcome(self) -> Outcome:
        """That of the first prompt, which outside a batch is the only one."""
        return self.outcomes[0]

    def __next__(self) -> T:
        return next(self._items)

    def close(self) -> None:
        """Stops early, and leaves the cache for the next prompt. Dropping it does the same."""
        self._items.close()


class Request:
    """It gives pieces of text if `wants_text`, and else tokens."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        context_length: int | None,
        text: Detokenizer | None,
        wants_text: bool,
    ) -> None:
        self.prompt, self.outcome = prompt, Outcome(len(prompt))
        self._options, self.sampler = options, Sampler(options, prompt)
        self._text, self._wants_text = text, wants_text
        # The last token is never fed back, so it needs no position.
        self._room = None if context_length is None else context_length - len(prompt) + 1
        self.last_token = prompt[-1]
        self._first_token_at = self._started_at = 0.0
        self._most = options.most_new_tokens(len(prompt))
        if options.max_new_tokens is None and self._most is not None and self._most <= 0:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, and max_length, which counts them, "
                f"is {options.max_length:,}; give max_new_tokens"
            )
        if self._most == 0:
            self.outcome.stop_reason = "max_new_tokens"

    @property
    def is_finished(self) -> bool:
        return self.outcome.stop_reason is not None

    def most_steps(self, limit: int) -> int:
        """How many new tokens may be fed back, up to `limit`."""
        bounds = self._most, self._room
        return min([limit, *(bound - 1 for bound in bounds if bound is not None)])

    def start(self, reused_tokens: int) -> None:
        self._started_at, self.outcome.reused_tokens = time.perf_counter(), reused_tokens

    def advance(self, token: int) -> list[int | str]:
        """Takes the sampler's next token, and gives what the caller gets: one item, or none."""
        self.last_token = token
        outcome, text, now = self.outcome, self._text, time.perf_counter()
        if not outcome.new_tokens:
            outcome.prompt_seconds, self._first_token_at = now - self._started_at, now
        outcome.new_tokens += 1
        outcome.decoding_seconds = now - self._first_token_at
        is_stop = token in self._options.stop_tokens
        piece = "" if text is None or is_stop else text.add(token)
        if is_stop:
            outcome.stop_reason = "stop_token"
        elif text is not None and text.has_stopped:
            outcome.stop_reason = "stop_string"
        elif outcome.new_tokens == self._most:
            outcome.stop_reason = "max_new_tokens"
        elif outcome.new_tokens == self._room:
            outcome.stop_reason = "context_length"
        elif now - self._started_at > self._options.max_time:
            outcome.stop_reason = "max_time"
        if text is None or not self._wants_text:
            return [] if is_stop else [token]
        piece += text.finish() if self.is_finished else ""
        return [piece] if piece else []
