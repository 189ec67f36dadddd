"""Measures how deep subgraphs nest, in the bytes of a model that protobuf will not parse."""

from collections.abc import Iterator

#: For each kind of message, the kinds in those of its fields that can lead to a subgraph.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}
_VARINT, _BYTES, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}


def subgraph_depth(model: memoryview) -> int:
    deepest, stack = 0, [("model", model, 0)]
    while stack:
        kind, message, depth = stack.pop()
        deepest = max(deepest, depth)
        for number, inner in _strings_in(message):
            if number in _FIELDS[kind]:
                stack.append((_FIELDS[kind][number], inner, depth + (kind == "attribute")))
    return deepest


def _strings_in(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The fields that have a length, with their numbers, as far as the message is whole."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, encoding = divmod(tag, 8)
        if number == 0 or encoding not in (_VARINT, _BYTES, *_FIXED_WIDTHS):
            return
        if encoding in _FIXED_WIDTHS:
            at += _FIXED_WIDTHS[encoding]
            continue
        value, at = _varint(message, at)
        if encoding == _BYTES:
            at += value
            if at <= len(message):
                yield number, message[at - value : at]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """A number, and the position after it."""
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    return 0, len(message)
