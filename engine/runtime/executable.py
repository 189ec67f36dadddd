"""Executables: a program with the bytecode compiled for it so far. They hold no device."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from devices.cache import DiskCache
from devices.device import Progress, Target
from devices.registry import get_backend, get_device
from devices.system.locks import COMPILE_LOCK
from engine.config import Config, resolve
from engine.errors import ConfigError, ModelError
from engine.files.arrays import detached
from engine.files.held import Folder, HeldFile
from engine.files.hub import SCHEME, HubFolder
from engine.frontends.checkpoints.source import CONFIG, CheckpointSource
from engine.frontends.onnx.registry import USER_DOMAINS
from engine.frontends.saved import Constants, SavedSource
from engine.frontends.sources import ModuleSource, OnnxSource, Source, release, repinned
from engine.graph.guards import NeedsInputs, Samples
from engine.graph.nodes import Module
from engine.storage.caches import CarriedCache, RecordingCache
from engine.storage.container import is_container
from engine.storage.programs import MOST_VARIANTS, ProgramCache, with_constants
from engine.storage.saved import Compiled, save

if TYPE_CHECKING:
    from engine.vm.code import Code
    from engine.vm.metadata import Metadata

PathLike: TypeAlias = str | os.PathLike[str]
Origin: TypeAlias = "PathLike | bytes | bytearray | memoryview | Module | Executable"
#: Gives a variant's code, or None if the cache has lost it since it was listed.
Variant: TypeAlias = Callable[[], "Code | None"]

HOST = "cpu"
#: The settings that change what is compiled, apart from the device.
_OPTIONS = ("precision", "plan_memory", "placement")
_COLLECT_BYTES = 1 << 20


class Family(NamedTuple):
    """The calls that one variant could serve, if its guards held."""

    overridden: tuple[str, ...] = ()
    #: The rank of each input that declares none; -1 for an absent one.
    ranks: tuple[int, ...] = ()
    #: Whether each kernel has a segment to itself, as hooks need.
    split: bool = False


class Executable:
    """Make one with `engine.compile`. Run it with `engine.load` or `engine.VirtualMachine`."""

    def __init__(
        self,
        source: Source,
        config: Config,
        arch: str | None = None,
        progress: Progress | None = None,
        moves: Mapping[str, str] | None = None,
    ) -> None:
        """`moves` renames the devices that a module pins its parameters to."""
        if config.executor == "interpreter":
            config = replace(config, device=HOST, placement=())
        elif arch is None or config.device == "auto":
            config = replace(config, device=get_device(config.device).name)
        self.source, self.config, self.arch = source, config, arch
        self.description = source.description
        self._progress, self._moves = progress, dict(moves or {})
        carried = source.machine_code() if isinstance(source, SavedSource) else {}
        self.cache = CarriedCache(config.cache_dir, config.cache_limit, carried)
        self._variants: dict[Family, list[Variant]] = {}

    @cached_property
    def key(self) -> str:
        """Differs whenever the compiled code would, for one source."""
        placed = (device for _, device in self.config.placement)
        names = dict.fromkeys([self.config.device, *placed, HOST])
        targets = [(name, self.target(name).key) for name in names]
        return repr((release(), targets, self._options(), self._moves))

    @cached_property
    def _programs(self) -> ProgramCache:
        disk = DiskCache(self.cache.directory, self.cache.limit)
        return ProgramCache(disk, f"{self.source.identity} {self.key}")

    @property
    def code(self) -> Code | None:
        """The bytecode for the usual call, or None if it depends on the inputs of a call."""
        with self.compiling():
            variants = self.variants(Family())
            for variant in reversed(variants):
                if (code := variant()) is not None:
                    return code
            if not variants and self._is_cached() and self._programs.listed(str(Family())) == []:
                return None
            try:
                return self.build(Family(), Samples())()
            except NeedsInputs:
                if self._is_cached():
                    self._programs.enlist(str(Family()))
                return None

    @property
    def metadata(self) -> Metadata:
        """Its functions, inputs, outputs, devices, constants and workspace sizes."""
        from engine.vm.metadata import metadata_of

        return metadata_of(self.description, self.code, self.config.device)

    def save(
        self, path: PathLike, *, late_bound: int | None = None, constants: PathLike | None = None
    ) -> None:
        """Writes one file that needs no other, replacing `path` only when it is complete.

        Weights of at least `late_bound` bytes are left out, to be given to `engine.load` as
        `constants`. If `constants` is a path here, they are written there.
        """
        if late_bound is not None and (type(late_bound) is not int or late_bound < 0):
            raise ConfigError(f"late_bound: expected a number of bytes, not {late_bound!r}")
        if constants is not None and late_bound is None:
            raise ConfigError("constants= needs late_bound=, the least bytes of such a constant")
        if constants is not None and os.path.realpath(constants) == os.path.realpath(path):
            raise ConfigError("the constants need a file of their own")
        with self.compiling():
            _ = self.code
            variants = [
                (str(family), code)
                for family, listed in self._variants.items()
                for variant in listed
                if not family.split and (code := variant()) is not None
            ]
            recorder = RecordingCache(self.cache)
            for _, code in variants:
                self._compile_kernels(code, recorder)
            for device in {device for _, code in variants for device in code.devices}:
                self.target(device).compile_runtime(recorder)
            compiled = Compiled(self.key, self._options(), variants, recorder.entries)
            side_file = None if constants is None else Path(constants)
            save(
                Path(path),
                self.description,
                self.source.portable(),
                compiled,
                late_bound,
                side_file,
            )

    def target(self, device: str) -> Target:
        """The code generator for a device; `arch` applies to those of the main device's kind."""
        kind = device.partition(":")[0]
        if self.arch is None or kind != self.config.device.partition(":")[0]:
            return get_device(device).target(self.config.precision)
        return get_backend(kind).target(self.arch, self.config.precision)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Holds the compile lock, and afterwards lets go of the parsed source."""
        with COMPILE_LOCK:
            try:
                yield
            finally:
                self.source.close()

    def variants(self, family: Family) -> list[Variant]:
        """Those that need no compiling, newest first. The caller is `compiling`."""
        if family not in self._variants:
            found: list[Variant] = []
            if self._is_cached():
                names = self._programs.listed(str(family)) or ()
                found += [partial(self._programs.load, name) for name in names]
            if isinstance(self.source, SavedSource):
                sections = self.source.listed(self.key, str(family))
                found += [partial(self.source.load, section) for section in sections]
            if len(self._variants) >= MOST_VARIANTS:
                del self._variants[next(key for key in self._variants if key != Family())]
            self._variants[family] = [cache(variant) for variant in found]
        return self._variants[family]

    def build(self, family: Family, samples: Samples) -> Variant:
        """Compiles a new variant. The caller is `compiling`."""
        from engine.lowering.compiler import compile_module

        variants = self.variants(family)
        module = repinned(self.source.trace(samples, family.overridden), self._moves)
        code = compile_module(module, self.config, arch=self.arch, split=family.split)
        del module
        self.source.close()
        if sum(constant.array.nbytes for constant in code.constants) > _COLLECT_BYTES:
            gc.collect()  # The graph has cycles, which hold the original weights.
        if self._is_cached():
            code = self._programs.store(str(family), code)
        else:
            code = with_constants(code, detached)
        self._compile_kernels(code, self.cache)
        variants[:] = [lambda: code, *variants[: MOST_VARIANTS - 1]]
        return variants[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Executable, (self.source, self.config, self.arch, None, self._moves)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self.config, name) for name in _OPTIONS}

    def _is_cached(self) -> bool:
        # Nothing can tell whether a user's operator still means what it did.
        is_stable = USER_DOMAINS.isdisjoint(self.description.domains)
        return is_stable and self.source.identity is not None

    def _compile_kernels(self, code: Code, cache: DiskCache) -> None:
        for index, device in enumerate(code.devices):
            self.target(device).compile(code.kernels(index), cache, self._progress)


def compile(
    model: Origin,
    *,
    config: PathLike | Config | None = None,
    constants: Constants | None = None,
    arch: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Executable:
    """Compiles a model without running it. The arguments are those of `engine.load`.

    With `arch`, such as "sm_90", the code is for that hardware, which need not be present.
    """
    executable = open_executable(model, config, constants, arch, progress, settings)
    _ = executable.code
    return executable


def open_executable(
    model: Origin,
    config: PathLike | Config | None,
    constants: Constants | None,
    arch: str | None,
    progress: Progress | None,
    settings: Mapping[str, Any],
) -> Executable:
    """Reads a model and settles its configuration."""
    if isinstance(model, Executable):
        config = model.config if config is None else config
    chosen = resolve(config, **settings)
    source = _open_source(model, chosen, constants)
    if constants is not None and (isinstance(model, Executable) or type(source) is not SavedSource):
        raise ConfigError("constants= is only for a file that was saved with late-bound constants")
    if isinstance(source, SavedSource) and not isinstance(model, Executable):
        # A file keeps the options that it was compiled with, unless others are asked for.
        default = Config()
        kept = {
            name: value
            for name, value in source.options.items()
            if name in _OPTIONS
            and settings.get(name) is None
            and getattr(chosen, name) == getattr(default, name)
        }
        chosen = replace(chosen, **kept)
    executable = Executable(source, chosen, arch, progress)
    if isinstance(model, Executable) and executable.key == model.key:
        with COMPILE_LOCK:
            executable._variants, executable._programs = model._variants, model._programs
    return executable


def _open_source(model: Origin, config: Config, constants: Constants | None) -> Source:
    if isinstance(model, Executable):
        return model.source
    if isinstance(model, Module):
        return ModuleSource(model)
    if isinstance(model, bytes | bytearray | memoryview):
        file, folder = HeldFile(bytes(model)), Folder(None)
    elif isinstance(model, str) and model.startswith(SCHEME):
        folder = HubFolder(model)
        file = HeldFile(folder.model, model)
    elif isinstance(model, str | os.PathLike):
        file, folder = HeldFile(Path(model)), Folder(Path(model).parent)
    elif hasattr(model, "SerializeToString"):
        file, folder = HeldFile(model.SerializeToString()), Folder(None)
    else:
        kinds = "a path, bytes, a ModelProto, a Builder's module() or an Executable"
        raise ModelError(f"a model is {kinds}, not a {type(model).__name__}")
    if is_container(file):
        return SavedSource(file, constants)
    kind = CheckpointSource if Path(file.label).name == CONFIG else OnnxSource
    return kind(file, folder, DiskCache(config.cache_dir, config.cache_limit))
