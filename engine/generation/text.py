"""Text to tokens, and tokens back to text in whole characters."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

from engine.errors import InputError, ModelError
from engine.frontends.folders import ModelFiles

NEEDS_EXTRA = "text needs an extra: pip install 'tensor-engine[generate]'"
_FILE = "tokenizer.json"


class Tokenizer:
    """The model's own, run by `tokenizers`: version 1, or the 0.x that transformers insists on."""

    def __init__(self, files: ModelFiles) -> None:
        try:
            import tokenizers
        except ImportError:
            raise ModelError(NEEDS_EXTRA) from None
        if (text := files.text(_FILE)) is None:
            raise ModelError(f"{files.label} has no {_FILE}, so it takes only token ids")
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(text)
            self._is_old = tokenizers.__version__.startswith("0.")
            if self._is_old:
                loaded.no_padding(), loaded.no_truncation()
                self._usual, self._literal = loaded, copy(loaded)
                self._literal.encode_special_tokens = True
                added = loaded.get_added_tokens_decoder()
            else:
                loaded.padding = loaded.truncation = None
                self._usual = loaded.compile()
                added = self._usual.added_tokens
        except Exception as error:  # Version 0 raises nothing narrower.
            raise ModelError(f"cannot read the {_FILE} of {files.label}: {error}") from None
        #: The control tokens, by their spelling.
        self.controls = {each.content: each for each in added.values() if each.special}

    def encode(self, text: str, *, framed: bool = False, literal: bool = False) -> list[int]:
        """`framed` adds the tokens that start a text. `literal` takes no control token as one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        if self._is_old:
            encode = (self._literal if literal else self._usual).encode
        else:
            encode = partial(self._usual.encode, encode_special_tokens=literal)
        return list(encode(text, add_special_tokens=framed).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """Control tokens have no text."""
        return str(self._usual.decode(tokens, skip_special_tokens=True))


class TextStream:
    """The text of new tokens. What may be the start of a stop string is held back.

    The library's own stream raises when a model makes bytes that are not UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, before: list[int], stops: Sequence[str]) -> None:
        """The tokens `before` decide, for one, whether the first word starts with a space."""
        self._decode, self._stops = tokenizer.decode, stops
        self._before, self._text_before = before, tokenizer.decode(before)
        self._unfinished: list[int] = []
        self.held, self.has_stopped = "", False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        text = self.held + self._characters(token)
        if not self._stops:
            return text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.has_stopped = "", True
            return text[: min(found)]
        certain = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)),
            len(text),
        )
        self.held = text[certain:]
        return text[:certain]

    def _characters(self, token: int) -> str:
        """Those that this token completes."""
        new = self._unfinished = [*self._unfinished, token]
        text = self._decode(self._before + new)
        if text == self._text_before or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        alone = self._decode(new)
        piece = text[len(self._text_before) :] if text.startswith(self._text_before) else alone
        self._before, self._text_before, self._unfinished = new, alone, []
        return piece
