"""Reads a model's bytes without protobuf, for where its weights lie and how deep it nests."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

#: For each kind of message, the kinds in those of its fields that can lead to a subgraph.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}
_VARINT, _BYTES, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA, _EXTERNAL_DATA, _KEY, _VALUE = 7, 5, 9, 13, 1, 2
_SMALLEST_CUT = 1 << 16

_Pieces = list[bytes | memoryview]


class _Field(NamedTuple):
    """One that has a length. Its tag ends at `start`, and its contents at `end`."""

    number: int
    contents: memoryview
    start: int
    end: int


def subgraph_depth(model: memoryview) -> int:
    deepest, stack = 0, [("model", model, 0)]
    while stack:
        kind, message, depth = stack.pop()
        deepest = max(deepest, depth)
        for number, inner, _, _ in _strings_in(message):
            if number in _FIELDS[kind]:
                stack.append((_FIELDS[kind][number], inner, depth + (kind == "attribute")))
    return deepest


def cut_weights(model: memoryview) -> tuple[bytes | memoryview, dict[int, memoryview]]:
    """The model with the raw data of its large initialisers emptied, and that data by position."""
    cut: dict[int, memoryview] = {}
    positions = count()

    def lean(tensor: memoryview) -> _Pieces:
        position = next(positions)
        raw = _found(tensor, _RAW_DATA)
        if not raw or len(raw[-1]) < _SMALLEST_CUT:  # Of several, protobuf takes the last.
            return [tensor]
        cut[position] = raw[-1]
        return _changed(tensor, _RAW_DATA, lambda _: [])

    pieces = _changed(model, _GRAPH, lambda graph: _changed(graph, _INITIALIZER, lean))
    return b"".join(pieces) if cut else model, cut


def data_locations(model: memoryview) -> list[str]:
    """The files that the main graph's initialisers name."""
    entries = _found(model, _GRAPH, _INITIALIZER, _EXTERNAL_DATA)
    named = (entry for entry in entries if b"location" in map(bytes, _found(entry, _KEY)))
    names = {bytes(name): None for entry in named for name in _found(entry, _VALUE)}
    return [name.decode(errors="replace") for name in names]


def _found(message: memoryview, *path: int) -> list[memoryview]:
    """The contents at the end of a path of fields' numbers."""
    found = [message]
    for number in path:
        found = [f.contents for each in found for f in _strings_in(each) if f.number == number]
    return found


def _changed(message: memoryview, number: int, change: Callable[[memoryview], _Pieces]) -> _Pieces:
    """A message with other contents in the fields of one number."""
    pieces: _Pieces = []
    done = 0
    for field in _strings_in(message):
        if field.number == number:
            new = change(field.contents)
            pieces += [message[done : field.start], _encoded(sum(map(len, new))), *new]
            done = field.end
    return [*pieces, message[done:]]


def _strings_in(message: memoryview) -> Iterator[_Field]:
    """The fields that have a length, as far as the message is whole."""
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        number, encoding = divmod(tag, 8)
        if number == 0 or encoding not in (_VARINT, _BYTES, *_FIXED_WIDTHS):
            return
        if encoding in _FIXED_WIDTHS:
            at = start + _FIXED_WIDTHS[encoding]
            continue
        value, at = _varint(message, start)
        if encoding == _BYTES:
            at += value
            if at <= len(message):
                yield _Field(number, message[at - value : at], start, at)


def _encoded(number: int) -> bytes:
    *low, high = (number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7))
    return bytes([*(byte | 128 for byte in low), high])


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """A number, and the position after it, which is past the end if it is not whole."""
    value = 0
    for place, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    return 0, len(message) + 1
