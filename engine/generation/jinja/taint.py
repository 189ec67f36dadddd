"""Taint tracking: which characters of a string are the template's own, and so are trusted.

Only a `Tracked` string has trusted characters. So an operation that nothing here follows can lose
trust, but can never give it to a message's text.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, Self

from jinja2 import Undefined
from markupsafe import Markup

#: The methods of `str` that give parts of it, in order.
SUBSTRING_METHODS = frozenset(
    {"strip", "lstrip", "rstrip", "removeprefix", "removesuffix"}
    | {"split", "rsplit", "splitlines", "partition", "rpartition"}
)
CASE_METHODS = frozenset({"lower", "upper", "capitalize", "title", "swapcase", "casefold"})

_TRUSTED_RUN = re.compile(b"\1+")
#: Rare ideographs. They have no case, and `repr` does not escape them.
_STAND_INS = 0x20000


class Tracked(str):
    __slots__ = ("_mask",)
    #: A byte for each character: 1 if it is trusted. Not public, so no template can read it.
    _mask: bytes

    def __str__(self) -> Self:
        return self

    def __iter__(self) -> Iterator[str]:
        return (subscript(self, at) for at in range(len(self)))


class _TrackedMarkup(Tracked, Markup):
    """What the filter `safe` gives."""

    __slots__ = ()


class TaintedInt(int):
    """A number that came from the caller. Its digits are not trusted, as a loop counter's are."""


def mask_of(text: str) -> bytes:
    return getattr(text, "_mask", None) or bytes(len(text))


def trusted(text: str) -> str:
    return _with_mask(text, b"\1" * len(text))


def trusted_spans(text: str) -> list[tuple[int, int]]:
    return [run.span() for run in _TRUSTED_RUN.finditer(mask_of(text))]


def is_trusted(value: object) -> bool:
    if isinstance(value, str):
        return 0 not in mask_of(value)
    if isinstance(value, Mapping):
        return all(map(is_trusted, value.items()))
    if isinstance(value, list | tuple):
        return all(map(is_trusted, value))
    return value is None or type(value) in (int, bool, range, Undefined)


def subscript(text: str, index: int | slice) -> str:
    if not isinstance(text, Tracked):
        return text[index]
    mask = mask_of(text)[index]
    return _with_mask(text[index], bytes([mask]) if isinstance(mask, int) else mask)


def join(separator: str, parts: list[str]) -> str:
    text = str.join(separator, parts)  # Markup's own method would escape the parts.
    return _with_mask(text, mask_of(separator).join(map(mask_of, parts)))


def repeat(text: str, times: int) -> str:
    return _with_mask(text * times, mask_of(text) * times)


def substrings(text: str, method: str, *args: Any, **kwargs: Any) -> Any:
    """Calls one of `SUBSTRING_METHODS`."""
    result = getattr(text, method)(*args, **kwargs)
    if not isinstance(text, Tracked):
        return result
    # Each search below can only succeed first where the part was really cut from.
    separator = (args[0] if args else kwargs.get("sep")) if method.endswith("split") else None
    at, parts = len(text) - len(result) if method == "removeprefix" else 0, []
    for part in [result] if isinstance(result, str) else result:
        at = text.index(part, at)
        parts.append(subscript(text, slice(at, at + len(part))))
        at += len(part) + len(separator or "")
    return parts[0] if isinstance(result, str) else type(result)(parts)


def replace(text: str, old: str, new: str, most: int = -1) -> str:
    if old:
        return join(new, substrings(text, "split", old, most))
    parts = ["", *text, ""]
    return join(new, parts if most < 0 else [*parts[:most], join("", parts[most:])])


def recased(text: str, result: str) -> str:
    """`result` is `text` in another case, where a character may have become several."""
    if len(result) == len(text):
        return _with_mask(result, mask_of(text))
    for change in str.upper, str.lower, str.casefold:
        if change(text) == result:
            runs = (bytes([bit]) * len(change(char)) for char, bit in zip(text, mask_of(text)))
            return _with_mask(result, b"".join(runs))
    return result


def traced(
    function: Callable[..., Any], args: list[Any], result: str, patterns: list[re.Pattern[str]]
) -> str | None:
    """`result` is `function(*args)`. This finds where in it some trusted characters went.

    Each argument has a pattern. The function is called again, with stand-ins for the trusted
    characters that group 1 matches, and they show the places. None if more than that changed.
    """
    used = set(result)
    spare = (code for code in count(_STAND_INS) if chr(code) not in used)
    table: dict[int, int] = {}

    def disguised(value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, Mapping):
            return {key: disguised(item, pattern) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(disguised(item, pattern) for item in value)
        if not isinstance(value, Tracked):
            return value
        chars = list(str.__iter__(value))
        for match in (m for span in trusted_spans(value) for m in pattern.finditer(value, *span)):
            for at in range(*match.span(1)):
                code = ord(chars[at])
                chars[at] = chr(table.get(code) or table.setdefault(code, next(spare)))
        return (Markup if isinstance(value, Markup) else str)("".join(chars))

    others = list(map(disguised, args, patterns))
    if not table:
        return result
    shadow = str.__str__(function(*others))
    if shadow.translate({new: old for old, new in table.items()}) != result:
        return None
    return _with_mask(result, bytes(map(str.__ne__, shadow, str.__iter__(result))))


def _with_mask(text: str, mask: bytes) -> str:
    if 1 not in mask:
        return Markup(text) if isinstance(text, Markup) else str.__str__(text)
    made = _TrackedMarkup(text) if isinstance(text, Markup) else Tracked(str.__str__(text))
    made._mask = mask
    return made
