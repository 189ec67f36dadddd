"""GGUF's container: keys, and a table of tensors, in one file or in several.

The gguf package maps a file by its path, trusts its counts, and takes seconds over a vocabulary.
"""

import hashlib
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from devices.kernel.dtypes import Array, dtype_named
from engine.errors import ModelError, UnsupportedError
from engine.files.documents import Document
from engine.files.folder import Folder
from engine.files.mapped import MappedFile
from engine.frontends.checkpoints import GGUF_MAGIC
from engine.frontends.common.gguf_blocks import BLOCK_TYPES

#: How the name of one file of several ends: its number from 1, and their count.
SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
#: The types of tensor, by their numbers.
_TYPES = (
    "F32", "F16", "Q4_0", "Q4_1", "Q4_2", "Q4_3", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K",
    "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S",
    "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M", "BF16", "Q4_0_4_4", "Q4_0_4_8",
    "Q4_0_8_8", "TQ1_0", "TQ2_0", "IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8", "MXFP4", "NVFP4",
    "Q1_0", "Q2_0", "F8_E4M3",
)  # fmt: skip
_READ = [*FLOATS, *(name for name in BLOCK_TYPES if name not in ("Q8_1", "Q8_K", "TQ2_0"))]
#: The types of a key's value, by their numbers, in the letters of `struct`.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd"))
_TEXT, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_HEADER_BYTES, _MOST_ITEMS, _MOST_ENTRIES, _MOST_AXES = 64 << 20, 1 << 22, 1 << 17, 4


@dataclass(frozen=True)
class Texts:
    """A list of texts as the file has it. A vocabulary is long, and often not needed."""

    data: bytes

    def __iter__(self) -> Iterator[str]:
        at = 0
        while at < len(self.data):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(self.data, at)[0]
            yield self.data[start:at].decode(errors="backslashreplace")

    def __repr__(self) -> str:
        return "a list of texts"


class Tensor(NamedTuple):
    type: str
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    file: MappedFile
    offset: int
    nbytes: int

    def rows(self) -> Array:
        """Its bytes, in the file's private copy."""
        data = self.file.array()[self.offset : self.offset + self.nbytes]
        return data.reshape(math.prod(self.shape[:-1]), -1)


class Header:
    """That of one file. Every tensor is checked to lie within it, and apart from the others."""

    def __init__(self, file: MappedFile) -> None:
        self.file, reader = file, _Reader(file)
        if file.read(0, len(GGUF_MAGIC)) != GGUF_MAGIC:
            is_pointer = file.read(0, 32).startswith(b"version https://git-lfs")
            kind = "a Git LFS pointer; fetch it with git lfs pull" if is_pointer else "not GGUF"
            raise ModelError(f"{file.label} is {kind}")
        if (version := reader.numbers("4sI")[1]) not in (2, 3):
            kind = "big-endian GGUF" if version % (1 << 24) == 0 else f"GGUF version {version}"
            raise UnsupportedError(
                f"{file.label} is {kind}; little-endian versions 2 and 3 are read"
            )
        tensors, keys = (reader.count(_MOST_ENTRIES, what) for what in ("tensors", "keys"))
        self.keys = Document({}, file.label)
        for _ in range(keys):
            if (key := reader.text()) in self.keys.entries:
                raise reader.damaged(f"it has the key {key!r:.80} twice")
            self.keys.entries[key] = reader.value(key)
        listed = [reader.tensor() for _ in range(tensors)]
        #: Stands for all but the tensors' data.
        self.digest = hashlib.sha256(reader.data[: reader.at]).hexdigest()
        alignment = self.keys.positive("general.alignment", int, 32)
        if alignment & alignment - 1:
            raise reader.damaged(f"general.alignment is {alignment}, which is no power of two")
        start = reader.at + -reader.at % alignment
        self.tensors = {name: t._replace(offset=start + t.offset) for name, t in listed}
        if len(self.tensors) < len(listed):
            raise reader.damaged("two of its tensors have one name")
        in_order = sorted(self.tensors.items(), key=lambda item: item[1].offset)
        for name, tensor in in_order:
            if (end := tensor.offset + tensor.nbytes) > file.size:
                cause = f"{name!r:.80} ends at byte {end:,} of {file.size:,}"
                raise ModelError(f"{file.label} is cut short: {cause}")
            if tensor.offset % alignment:
                raise reader.damaged(f"{name!r:.80} does not start at a multiple of {alignment}")
        for (one, before), (other, after) in pairwise(in_order):
            if before.offset + before.nbytes > after.offset:
                raise reader.damaged(f"{one!r:.80} and {other!r:.80} overlap")


def open_splits(first: Header, folder: Folder) -> list[Header]:
    """All of a model's files. The others' names come from that of the first, and not from a key."""
    label, count = first.file.label, first.keys.get("split.count", int) or 1
    if count == 1:
        return [first]
    name = re.split(r"[/\\]", label)[-1]
    if (match := SPLIT.search(name)) is None or int(match[2]) != count:
        raise ModelError(
            f"{label} is one of {count} files, and is not NAME-00001-of-{count:05}.gguf"
        )
    names = [f"{name[: match.start(1)]}{n + 1:05}{name[match.end(1) :]}" for n in range(count)]
    if first.keys.get("split.no", int):
        raise ModelError(f"{label} is not the model's first file; give {names[0]}")
    headers = [first, *(Header(folder.open(other)) for other in names[1:])]
    for number, header in enumerate(headers):
        if [header.keys.get(f"split.{key}", int) for key in ("no", "count")] != [number, count]:
            raise ModelError(f"{header.file.label} is not file {number + 1} of {count}")
    tensors = [name for header in headers for name in header.tensors]
    if not len(tensors) == len(set(tensors)) == first.keys.need("split.tensors.count", int):
        raise ModelError(f"{label}: the tensors in its files disagree with split.tensors.count")
    return headers


class _Reader:
    def __init__(self, file: MappedFile) -> None:
        self._file, self.data, self.at = file, b"", 0

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._file.label} is damaged: {cause}")

    def numbers(self, letters: str) -> tuple[Any, ...]:
        start = self._advance(struct.calcsize(f"<{letters}"))
        return struct.unpack_from(f"<{letters}", self.data, start)

    def count(self, most: int, what: str, letter: str = "Q") -> int:
        if (count := int(self.numbers(letter)[0])) > most:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def text(self) -> str:
        start = self._advance(self.numbers("Q")[0])
        return self.data[start : self.at].decode(errors="backslashreplace")

    def value(self, key: str) -> Any:
        (kind,) = self.numbers("I")
        if kind != _ARRAY:
            return self.text() if kind == _TEXT else self.numbers(self._letter(kind, key))[0]
        (kind,), count = self.numbers("I"), self.count(_MOST_ITEMS, f"items of {key!r:.80}")
        if kind != _TEXT:
            dtype = np.dtype(f"<{self._letter(kind, key)}")
            start = self._advance(count * dtype.itemsize)
            return np.frombuffer(self.data, dtype, count, start)
        start = at = self.at
        for _ in range(count):
            if at + _LENGTH.size > len(self.data):
                self._reach(at + _LENGTH.size)
            at += _LENGTH.size + _LENGTH.unpack_from(self.data, at)[0]
        self._advance(at - start)
        return Texts(self.data[start:at])

    def tensor(self) -> tuple[str, Tensor]:
        name = self.text()
        label = f"{self._file.label}: the tensor {name!r:.80}"
        shape = self.numbers("Q" * self.count(_MOST_AXES, f"axes of {name!r:.80}", "I"))[::-1]
        number, offset = self.numbers("IQ")
        if (kind := _TYPES[number] if number < len(_TYPES) else str(number)) not in _READ:
            known = ", ".join(_READ)
            raise UnsupportedError(f"{label} has the type {kind}, which is not one of {known}")
        block = BLOCK_TYPES.get(kind)
        elements, nbytes = (
            (block.elements, block.nbytes) if block else (1, dtype_named(FLOATS[kind]).itemsize)
        )
        if not shape or 0 in shape or shape[-1] % elements:
            raise ModelError(f"{label} cannot have the shape {list(shape)} in {kind}")
        return name, Tensor(kind, shape, self._file, offset, math.prod(shape) // elements * nbytes)

    def _letter(self, kind: int, key: str) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"the value of {key!r:.80} has the unknown type {kind}")
        return _NUMBERS[kind]

    def _advance(self, nbytes: int) -> int:
        self._reach(self.at + nbytes)
        self.at += nbytes
        return self.at - nbytes

    def _reach(self, end: int) -> None:
        if len(self.data) < end <= min(self._file.size, _MOST_HEADER_BYTES):
            wanted = min(max(2 * end, 1 << 16), _MOST_HEADER_BYTES)
            self.data += self._file.read(len(self.data), wanted - len(self.data))
        if end > len(self.data):
            room = min(self._file.size, _MOST_HEADER_BYTES)
            cause = f"its header runs to byte {end:,}, and may have {room:,}"
            raise ModelError(f"{self._file.label} is cut short or damaged: {cause}")
