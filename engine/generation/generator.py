"""The public face of generation."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack

from devices.device import Progress
from engine.errors import ConfigError, InputError
from engine.frontends.folders import ModelFiles
from engine.generation.batches import Padding, padding_of
from engine.generation.chat import ChatTemplate, Message
from engine.generation.decoder import Decoder, purpose_of
from engine.generation.loops import alone, together
from engine.generation.options import Options, Overrides, defaults_of
from engine.generation.requests import Generation, Request
from engine.generation.text import TextStream, Tokenizer
from engine.runtime.compilation.loader import open_executable
from engine.runtime.model import Model

Prompt = str | Sequence[int] | Sequence[Message]


class Generator:
    """A language model that makes tokens or text. Threads may share one.

    `source` is a folder or "hf://owner/repo" with an ONNX decoder or a safetensors checkpoint, or
    the model's file in one. The other arguments are those of `engine.load`. Each method checks its
    arguments at once, and returns an iterator that computes as it is read.
    """

    def __init__(
        self, source: str | os.PathLike[str], *, progress: Progress | None = None, **settings: Any
    ) -> None:
        self._files = files = ModelFiles(source)
        self._defaults = defaults_of(files)
        #: The file that was loaded.
        self.source: str = files.model
        #: The most tokens that the model can see, if its files say.
        self.context_length: int | None = (
            files.genai.get("context_length", int)
            or files.config.get("max_position_embeddings", int)
            or files.config.get("n_positions", int)
        )
        config, constants = settings.pop("config", None), settings.pop("constants", None)
        executable = open_executable(files.model, config, constants, None, progress, settings)
        if progress is not None:
            progress(0, 0)  # Downloading is over.
        executable.compiler.budget.purpose = purpose_of(executable, files, self.context_length)
        self.model = Model(executable)
        self._decoder = Decoder(self.model, files)

    def tokens(self, ids: Iterable[int], **options: Unpack[Overrides]) -> Generation[int]:
        """The tokens that follow `ids`. A stop token is not among them."""
        return self._alone(self._of_tokens(ids, self._defaults.overridden(options)))

    def complete(self, text: str, **options: Unpack[Overrides]) -> Generation[str]:
        """The text that follows `text`, in pieces of whole characters."""
        return self._alone(self._of_text(text, self._defaults.overridden(options)))

    def chat(self, messages: Sequence[Message], **options: Unpack[Overrides]) -> Generation[str]:
        """The assistant's reply, in pieces. Each message has a "role" and a "content"."""
        return self._alone(self._of_chat(messages, self._defaults.overridden(options)))

    def batch(
        self, prompts: Iterable[Prompt], *, batch_size: int = 8, **options: Unpack[Overrides]
    ) -> Generation[tuple[int, Any]]:
        """Pairs of a prompt's number and its next item, with `batch_size` prompts at work.

        A prompt is token ids, a text or messages, and gets what it would from its own method.
        """
        if type(batch_size) is not int or batch_size < 1:
            raise ConfigError(f"batch_size: expected a whole number from 1, not {batch_size!r}")
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise InputError("a batch is a list of prompts")
        chosen, requests = self._defaults.overridden(options), []
        for number, prompt in enumerate(prompts):
            try:
                requests.append(self._of_any(prompt, chosen))
            except InputError as error:
                raise InputError(f"prompt {number}: {error}") from None
        items = (item for item in self._together(requests, min(batch_size, len(requests))))
        return Generation(items, [request.outcome for request in requests])

    def __repr__(self) -> str:
        return f"<Generator {self.source!r} on {self.model.device}>"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._files, self._tokenizer)

    @cached_property
    def _padding(self) -> Padding | None:
        return padding_of(self._decoder)

    def _alone(self, request: Request) -> Generation[Any]:
        return Generation(alone(self._decoder, request), [request.outcome])

    def _together(self, requests: list[Request], size: int) -> Iterator[tuple[int, Any]]:
        if size > 1 and self._padding is not None:
            yield from together(self._decoder, requests, size, self._padding)
        else:
            for number, request in enumerate(requests):
                yield from ((number, item) for item in alone(self._decoder, request))

    def _of_any(self, prompt: Any, options: Options) -> Request:
        if isinstance(prompt, str):
            return self._of_text(prompt, options)
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)
        return self._of_chat(prompt, options) if is_chat else self._of_tokens(prompt, options)

    def _of_tokens(self, ids: Iterable[int], options: Options) -> Request:
        try:
            prompt = self._checked(list(map(operator.index, ids)))
        except TypeError:
            raise InputError(f"expected a flat list of token ids, not {ids!r:.60}") from None
        stops = options.stop_strings
        text = TextStream(self._tokenizer, prompt, stops) if stops else None
        return Request(prompt, options, self.context_length, text, wants_text=False)

    def _of_text(self, text: str, options: Options) -> Request:
        if not isinstance(text, str):
            raise InputError(f"expected a text, not {text!r:.60}")
        prompt = self._checked(self._tokenizer.encode(text, framed=True))
        stream = TextStream(self._tokenizer, prompt, options.stop_strings)
        return Request(prompt, options, self.context_length, stream, wants_text=True)

    def _of_chat(self, messages: Sequence[Message], options: Options) -> Request:
        prompt = self._checked(self._template.prompt(messages))
        stream = TextStream(self._tokenizer, [], options.stop_strings)
        return Request(prompt, options, self.context_length, stream, wants_text=True)

    def _checked(self, prompt: list[int]) -> list[int]:
        if not prompt:
            raise InputError("the prompt is empty")
        if self.context_length is not None and len(prompt) > self.context_length:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, "
                f"and the model's context holds {self.context_length:,}"
            )
        size = self._decoder.vocabulary
        for token in min(prompt), max(prompt):
            if not 0 <= token < (size or 1 << 31):
                raise InputError(
                    f"the token {token} is not in the vocabulary of {size or 'any size'}"
                )
        return prompt
