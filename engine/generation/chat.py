"""Turns messages into a prompt with the model's own template, which runs in Jinja's sandbox."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import count
from typing import Any, NoReturn

from engine.errors import InputError, ModelError
from engine.frontends.folders import ModelFiles
from engine.generation.text import NEEDS_EXTRA, Tokenizer

Message = Mapping[str, Any]

_PRIVATE_USE = 0xF0000
#: These tags only mark the assistant's words, for training.
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, files: ModelFiles, tokenizer: Tokenizer) -> None:
        try:
            from jinja2 import TemplateError
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise ModelError(NEEDS_EXTRA) from None
        settings = files.document("special_tokens_map.json").entries
        settings |= files.document("tokenizer_config.json").entries
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        self._source, self._tokenizer = _source(files, settings), tokenizer
        try:
            self._template = sandbox.from_string(self._source, _globals(settings))
        except (TemplateError, RecursionError) as error:
            raise ModelError(f"the chat template of {files.label} is invalid: {error}") from None
        longest_first = sorted(tokenizer.controls, key=len, reverse=True)
        self._any_control = "|".join(map(re.escape, longest_first)) or "(?!)"

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Only the template makes control tokens. In a message, their spelling is plain text."""
        _check(messages)
        encode, strings = self._tokenizer.encode, list[str]()
        _with_strings(messages, strings.append)
        if all(encode(text) == encode(text, literal=True) for text in strings):
            return encode(self._render(messages))
        used = {*self._source, *"".join(strings)}
        mark = next(char for char in map(chr, count(_PRIVATE_USE)) if char not in used)
        marked = _with_strings(
            messages, lambda text: re.sub(f"(?={self._any_control})", mark, text)
        )
        parts = ["", *re.split(f"(?<!{mark})({self._any_control})", self._render(marked)), ""]
        tokens, controls = [], self._tokenizer.controls
        for before, text, after in zip(parts[::2], parts[1::2], parts[2::2]):
            text = text.lstrip() if before and controls[before].rstrip else text
            text = text.rstrip() if after and controls[after].lstrip else text
            tokens += encode(text.replace(mark, ""), literal=True) + encode(after)
        return tokens

    def _render(self, messages: Sequence[Message]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ModelError(f"the chat template failed: {error}") from None


def _source(files: ModelFiles, settings: Mapping[str, Any]) -> str:
    source = files.text("chat_template.jinja") or settings.get("chat_template")
    source = source or files.document("chat_template.json").entries.get("chat_template")
    if isinstance(source, list):
        named = (each for each in source if isinstance(each, dict))
        source = next((t.get("template") for t in named if t.get("name") == "default"), None)
    if not isinstance(source, str):
        raise ModelError(f"{files.label} has no chat template; it can still complete a text")
    return _TRAINING_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1") + tag[3], source)


def _globals(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What templates expect to find: `bos_token` and its like, and two functions."""
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    return tokens | {
        "tools": None,
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _check(messages: Sequence[Message]) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            'a chat is a list of messages, such as [{"role": "user", "content": "Hi"}]'
        )
    for number, message in enumerate(messages):
        for key in "role", "content":
            if not isinstance(message, Mapping) or not isinstance(message.get(key), str):
                raise InputError(f"message {number} must be a dict whose {key!r} is text")


def _with_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, Mapping):
        return dict(_with_strings(item, change) for item in value.items())
    if isinstance(value, list | tuple):
        return [_with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
