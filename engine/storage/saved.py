"""Saved executables: a stable part that every release reads, and a compiled part for one."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import engine
from devices.kernel.dtypes import Array
from engine.errors import ModelError
from engine.files.arrays import bytes_of
from engine.files.documents import Document
from engine.files.writing import replacing
from engine.graph.nodes import Module
from engine.graph.ports import Description, port_of
from engine.graph.types import TensorType
from engine.storage.codec import INLINE_BYTES, decode, encode
from engine.storage.container import Container, checksum, write_container
from engine.vm.code import Code

_ARRAY, _LATE = "array/", "late/"


@dataclass(frozen=True)
class Portable:
    """A program as any release can read it: a module; or, without its `weights`, an ONNX model or
    a checkpoint's config."""

    graph: Module | bytes | Document
    weights: Mapping[str, Array]
    #: Those of the `weights` that are quantised.
    formats: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Compiled:
    """The second part. It is used only where `key` (release, targets and options) is the same."""

    key: str
    options: Mapping[str, Any]
    variants: Sequence[tuple[str, Code]]  # each with its kind of call
    machine_code: Mapping[str, bytes]  # entries of the kernel cache


def save(
    path: Path,
    description: Description,
    portable: Portable,
    compiled: Compiled,
    late_bound: int | None,
    side_file: Path | None,
) -> None:
    """Weights of at least `late_bound` bytes are left out, and go to `side_file` if any."""
    late = {
        name: array
        for name, array in portable.weights.items()
        if late_bound is not None
        and array.nbytes >= max(late_bound, INLINE_BYTES + 1)
        and not array.dtype.hasobject
    }
    sections = _Sections({id(array): name for name, array in late.items()})
    ports = tuple(port_of(name, TensorType(a.dtype, a.shape)) for name, a in late.items())
    sections.add("description", (description, ports))
    if isinstance(portable.graph, Module):
        sections.add("module", portable.graph)
    else:
        if isinstance(portable.graph, Document):
            sections.data["checkpoint"] = json.dumps(portable.graph.entries).encode()
        else:
            sections.data["onnx"] = portable.graph
        sections.add("weights", tuple(portable.weights.items()))
        if portable.formats:
            sections.add("formats", tuple(portable.formats.items()))
    # Bytecode has weights folded and packed into it, so it cannot be kept without them.
    variants = () if late else compiled.variants
    for number, (_, code) in enumerate(variants):
        sections.add(f"code/{number}", code)
    sections.add("machine code", tuple(compiled.machine_code.items()))
    manifest = {
        "written by": engine.__version__,
        "key": compiled.key,
        "options": compiled.options,
        "families": [kind for kind, _ in variants],
    }
    sections.data["manifest"] = json.dumps(manifest).encode()
    with replacing(path) as file:
        write_container(file, sections.data.items())
        if side_file is not None:
            side = _Sections({})
            side.add("constants", tuple(late.items()))
            with replacing(side_file) as other:
                write_container(other, side.data.items())


class _Sections:
    """A file's contents. An array is named by its checksum, so that equal ones are kept once."""

    def __init__(self, late: Mapping[int, str]) -> None:
        self.data: dict[str, bytes | Array] = {}
        self._late = late

    def add(self, name: str, root: object) -> None:
        arrays: list[str] = []

        def store(array: Array) -> str:
            if id(array) in self._late:
                return _LATE + self._late[id(array)]
            arrays.append(_ARRAY + checksum(array))
            self.data[arrays[-1]] = array
            return arrays[-1]

        document = encode(root, store)
        self.data[name] = json.dumps(arrays).encode() + b"\n" + document


@contextmanager
def reading(container: Container, section: str) -> Iterator[None]:
    """A checksum shows that a section is as it was written, not that its writer was sound."""
    try:
        yield
    except ModelError:
        raise
    except (ValueError, TypeError, LookupError):
        raise container.damaged(f"its section {section!r} cannot be read") from None


def map_arrays(container: Container, names: Sequence[str]) -> Mapping[str, Array]:
    container.check(names)
    return {name: container.mapped(name) for name in names}


def read_section(
    container: Container,
    name: str,
    late: Mapping[str, Array] | None = None,
    load_arrays: Callable[[Container, Sequence[str]], Mapping[str, Array]] = map_arrays,
) -> Any:
    """`load_arrays` gives the bytes of the sections that this one refers to."""

    def fetch(array: str) -> Array:
        if array.startswith(_LATE):
            return bytes_of((late or {})[array.removeprefix(_LATE)])
        return arrays[array]

    names, _, document = container.read(name).partition(b"\n")
    with reading(container, name):
        arrays = load_arrays(container, json.loads(names))
    return decode(document, fetch)
