"""Saved executables: a stable part that every release reads, and a compiled part for one."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

import engine
from devices.kernel.dtypes import Array
from devices.system.mappings import drop_pages
from engine.errors import InputError, ModelError
from engine.files.arrays import bytes_of
from engine.files.held import HeldFile
from engine.files.writing import replacing
from engine.frontends.sources import ModuleSource, Portable, Source
from engine.graph.guards import Samples
from engine.graph.inputs import convert, unknown_name
from engine.graph.nodes import Module
from engine.graph.ports import Description, Port, port_of
from engine.graph.types import TensorType
from engine.storage.codec import INLINE_BYTES, decode, encode
from engine.storage.container import Container, checksum, write_container

if TYPE_CHECKING:
    from engine.frontends.onnx.importer import OnnxGraph
    from engine.vm.code import Code

#: Late-bound constants: arrays by name, or the path of the side file that holds them.
Constants: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_ARRAY, _LATE = "array/", "late/"


@dataclass(frozen=True)
class Compiled:
    """The second part. It is used only where `key` (release, targets and options) is the same."""

    key: str
    options: Mapping[str, Any]
    variants: Sequence[tuple[str, Code]]  # each with its family
    machine_code: Mapping[str, bytes]  # entries of the kernel cache


def save(
    path: Path,
    source: Source,
    compiled: Compiled,
    late_bound: int | None,
    side_file: Path | None,
) -> None:
    """Weights of at least `late_bound` bytes are left out, and go to `side_file` if any."""
    portable = source.portable()
    late = {
        name: array
        for name, array in portable.weights.items()
        if late_bound is not None
        and array.nbytes >= max(late_bound, INLINE_BYTES + 1)
        and not array.dtype.hasobject
    }
    sections = _Sections({id(array): name for name, array in late.items()})
    ports = tuple(port_of(name, TensorType(a.dtype, a.shape)) for name, a in late.items())
    sections.add("description", (source.description, ports))
    if isinstance(portable.graph, Module):
        sections.add("module", portable.graph)
    else:
        sections.data["onnx"] = portable.graph
        sections.add("weights", tuple(portable.weights.items()))
    # Bytecode has weights folded and packed into it, so it cannot be kept without them.
    variants = () if late else compiled.variants
    for number, (_, code) in enumerate(variants):
        sections.add(f"code/{number}", code)
    sections.add("machine code", tuple(compiled.machine_code.items()))
    manifest = {
        "written by": engine.__version__,
        "key": compiled.key,
        "options": compiled.options,
        "families": [family for family, _ in variants],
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
def _reading(container: Container, section: str) -> Iterator[None]:
    """A checksum shows that a section is as it was written, not that its writer was sound."""
    try:
        yield
    except ModelError:
        raise
    except (ValueError, TypeError, LookupError):
        raise container.damaged(f"its section {section!r} cannot be read") from None


def _read(container: Container, name: str, late: Mapping[str, Array] | None = None) -> Any:
    def fetch(array: str) -> Array:
        if array.startswith(_LATE):
            return bytes_of((late or {})[array.removeprefix(_LATE)])
        return container.mapped(array)

    arrays, _, document = container.read(name).partition(b"\n")
    with _reading(container, name):
        container.check(json.loads(arrays))
    return decode(document, fetch)


class SavedSource(Source):
    """A saved file. Its graph and its original weights are read only if it must be traced."""

    def __init__(self, file: HeldFile, constants: Constants | None) -> None:
        self._container = Container(file)
        if "manifest" not in self._container.table:
            raise ModelError(f"{file.label} holds constants, not a program; pass it as constants=")
        self.description: Description
        with _reading(self._container, "description"):
            self.description, self._late = _read(self._container, "description")
        with _reading(self._container, "manifest"):
            manifest = json.loads(self._container.read("manifest"))
            self._key, self._families = manifest["key"], list(manifest["families"])
            #: The settings that it was compiled with.
            self.options: dict[str, Any] = dict(manifest["options"])
        self._graph: OnnxGraph | Source | None = None
        self._supplied: Container | dict[str, Array]
        if constants is None or isinstance(constants, Mapping):
            # Copies, since a later variant must not see what the caller writes to its arrays.
            given = self._bind(constants or {})
            self._supplied = {name: np.array(array) for name, array in given.items()}
            sums: Iterable[str] = map(checksum, self._supplied.values())
        else:
            self._supplied = Container(HeldFile(Path(constants)))
            if "constants" not in self._supplied.table:
                raise ModelError(f"{os.fspath(constants)} is not a file of constants")
            self._constants()
            sums = [self._supplied.digest]
        self.identity = checksum(" ".join([self._container.digest, *sums]).encode())

    def listed(self, key: str, family: str) -> list[str]:
        """The sections of a family's variants, if they were compiled under this key."""
        families = self._families if key == self._key else ()
        return [f"code/{number}" for number, name in enumerate(families) if name == family]

    def load(self, section: str) -> Code:
        from engine.vm.code import Code
        from engine.vm.verify import verify

        code = _read(self._container, section)
        if not isinstance(code, Code):
            raise self._container.damaged(f"its section {section!r} is not bytecode")
        verify(code)
        return code

    def machine_code(self) -> dict[str, bytes]:
        """Each entry's key names its target and its generator, so no stale one is asked for."""
        with _reading(self._container, "machine code"):
            return dict(_read(self._container, "machine code"))

    def trace(self, samples: Samples, overridden: Collection[str] = ()) -> Module:
        return self._parsed().trace(samples, overridden)

    def portable(self) -> Portable:
        graph = self._parsed()
        if isinstance(graph, Source):
            return graph.portable()
        return Portable(self._container.read("onnx"), graph.weights)

    def close(self) -> None:
        if self._graph is not None:
            self._graph = None
            # Code may keep the file mapped, with the original weights that tracing has just read.
            drop_pages([self._container.file.array()])

    def _parsed(self) -> OnnxGraph | Source:
        if self._graph is None and "module" in self._container.table:
            self._graph = ModuleSource(_read(self._container, "module", self._constants()))
        if self._graph is None:
            from engine.frontends.onnx.importer import OnnxGraph
            from engine.frontends.onnx.protos import parse_model

            model = parse_model(self._container.read("onnx"), self._container.file.label)
            weights = dict(_read(self._container, "weights", self._constants()))
            self._graph = OnnxGraph(model, None, weights)
        return self._graph

    def _constants(self) -> dict[str, Array]:
        if isinstance(self._supplied, Container):
            return self._bind(dict(_read(self._supplied, "constants")))
        return self._supplied

    def _bind(self, given: Mapping[str, Any]) -> dict[str, Array]:
        ports: Sequence[Port] = self._late
        label = self._container.file.label
        for name in sorted(given.keys() - {port.name for port in ports}, key=str):
            raise ModelError(f"{label}: {unknown_name('late-bound constant', name, ports)}")
        if missing := [port for port in ports if port.name not in given]:
            listed = ", ".join(f"{port.name!r} ({port})" for port in missing[:5])
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise ModelError(f"{label} needs constants=, for the late-bound {listed}{more}")
        try:
            return {port.name: convert(port, given[port.name]) for port in ports}
        except InputError as error:
            cause = str(error).removeprefix("input ")
            raise ModelError(f"{label}: late-bound constant {cause}") from None
