"""Builds variants from a source, for one set of settings, or finds them already built."""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

from devices.cache import DiskCache
from devices.device import Progress, Target
from devices.registry import get_backend, get_device
from devices.system.locks import COMPILE_LOCK
from engine.config import HOST, Config
from engine.files.arrays import detached
from engine.frontends.onnx.registry import USER_DOMAINS
from engine.frontends.saved import SavedSource
from engine.frontends.sources import Source, detach_constants, release, repinned
from engine.graph.guards import NeedsInputs, Samples
from engine.graph.nodes import Module
from engine.runtime.variants import Family, Variant
from engine.storage.caches import CarriedCache
from engine.storage.programs import ProgramCache, with_constants
from engine.vm.code import Code

#: The settings that change what is compiled, apart from the device.
OPTIONS = ("precision", "weights", "plan_memory", "placement")
_COLLECT_BYTES = 1 << 20


class Compiler:
    """`moves` renames the devices that a module pins its parameters to."""

    def __init__(
        self,
        source: Source,
        config: Config,
        arch: str | None,
        progress: Progress | None,
        moves: Mapping[str, str],
    ) -> None:
        self.source, self.config, self.arch, self.moves = source, config, arch, dict(moves)
        self.options: dict[str, Any] = {name: getattr(config, name) for name in OPTIONS}
        self._progress = progress
        carried = source.machine_code() if isinstance(source, SavedSource) else {}
        self.cache = CarriedCache(config.cache_dir, config.cache_limit, carried)
        if config.precision != "fp32" and self.target(config.device).precision != config.precision:
            _warn_of_precision(config.device, config.precision)

    @cached_property
    def key(self) -> str:
        """Differs whenever the compiled code would, for one source."""
        placed = (device for _, device in self.config.placement)
        names = dict.fromkeys([self.config.device, *placed, HOST])
        targets = [(name, self.target(name).key) for name in names]
        return repr((release(), targets, self.options, self.moves))

    @cached_property
    def programs(self) -> ProgramCache:
        disk = DiskCache(self.cache.directory, self.cache.limit)
        return ProgramCache(disk, f"{self.source.identity} {self.key}")

    def target(self, device: str) -> Target:
        """The code generator for a device; `arch` applies to those of the main device's kind."""
        kind = device.partition(":")[0]
        if self.arch is None or kind != self.config.device.partition(":")[0]:
            return get_device(device).target(self.config.precision)
        return get_backend(kind).target(self.arch, self.config.precision)

    @contextmanager
    def reading(self) -> Iterator[Source]:
        """Holds the compile lock, and afterwards lets go of the parsed source."""
        with COMPILE_LOCK:
            try:
                yield self.source
            finally:
                self.source.close()

    def stored(self, family: Family) -> list[Variant]:
        """Those in the program cache or in the saved file, newest first."""
        reads: list[Callable[[], Code | None]] = []
        if self._is_cached(family):
            names = self.programs.listed(str(family)) or ()
            reads += [partial(self.programs.load, name) for name in names]
        if isinstance(self.source, SavedSource):
            sections = self.source.listed(self.key, str(family))
            reads += [partial(self.source.load, section) for section in sections]
        return list(map(Variant, reads))

    def build_blind(self, family: Family) -> Variant | None:
        """A variant for no call in particular, or None if tracing needs a call's inputs."""
        if self._is_cached(family) and self.programs.listed(str(family)) == []:
            return None
        try:
            return self.build(family, Samples())
        except NeedsInputs:
            if self._is_cached(family):
                self.programs.enlist(str(family))
            return None

    def build(self, family: Family, samples: Samples) -> Variant:
        with self.reading():
            program: Code | Module
            if family.interpreted:
                program, _ = self._trace(family, samples)
                detach_constants(program)
            else:
                program = self._compile(family, samples)
        return Variant(lambda: program)

    def compile_kernels(self, code: Code, cache: DiskCache) -> None:
        for index, device in enumerate(code.devices):
            self.target(device).compile(code.kernels(index), cache, self._progress)

    def _trace(self, family: Family, samples: Samples) -> tuple[Module, frozenset[str]]:
        """The module, and the parameters that it may write to."""
        module = repinned(self.source.trace(samples, family.overridden), self.moves)
        if family.carrying is None:
            return module, frozenset()
        from engine.passes.carry import for_stream

        return for_stream(module, family.carrying)

    def _compile(self, family: Family, samples: Samples) -> Code:
        from engine.lowering.compiler import compile_module

        module, lent = self._trace(family, samples)
        code = compile_module(module, self.config, arch=self.arch, split=family.split, lent=lent)
        del module
        self.source.close()
        if sum(constant.array.nbytes for constant in code.constants) > _COLLECT_BYTES:
            gc.collect()  # The graph has cycles, which hold the original weights.
        if self._is_cached(family):
            code = self.programs.store(str(family), code)
        else:
            code = with_constants(code, detached)
        self.compile_kernels(code, self.cache)
        return code

    def _is_cached(self, family: Family) -> bool:
        # Nothing can tell whether a user's operator still means what it did.
        is_stable = USER_DOMAINS.isdisjoint(self.source.description.domains)
        return is_stable and self.source.identity is not None and not family.interpreted


@cache
def _warn_of_precision(device: str, precision: str) -> None:
    warnings.warn(f"{device} cannot use precision {precision}, and computes in fp32", stacklevel=2)
