"""Builds variants from a source, for one set of settings, or finds them already built."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

from devices.cache import DiskCache
from devices.device import Progress, Target
from devices.registry import get_backend, get_device
from devices.system.garbage import collecting_seldom, trim_heap
from devices.system.locks import COMPILE_LOCK
from devices.system.mappings import drop_pages
from devices.system.thread_pool import Crew
from engine.config import HOST, Config
from engine.errors import RunError
from engine.files.arrays import detached
from engine.frontends.onnx.registry import USER_DOMAINS
from engine.frontends.saved import SavedSource
from engine.frontends.sources import Source, release, repinned
from engine.graph.guards import NeedsInputs, Samples
from engine.graph.nodes import Module
from engine.graph.partition import Partition
from engine.runtime.compilation.memory_budget import Fit
from engine.runtime.compilation.variants import Family, Variant
from engine.storage.caches import CarriedCache
from engine.storage.programs import ProgramCache, with_constants
from engine.vm.code import Code

#: The settings that change what is compiled, apart from the device.
OPTIONS = ("precision", "weights", "plan_memory", "placement")
_COLLECT_BYTES = 1 << 20

_log = logging.getLogger("engine.variants")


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
        self.fit = Fit(source.description, config, arch, partial(_target, config, arch))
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
        return _target(self.config, self.arch, device)

    def name_of(self, family: Family) -> str:
        """What its variants are stored under."""
        partition = self.fit.partition
        return f"{family} {partition.digest}" if partition else str(family)

    @contextmanager
    def reading(self) -> Iterator[Source]:
        """Holds the compile lock, and afterwards lets go of the parsed source."""
        with COMPILE_LOCK, collecting_seldom():
            try:
                yield self.source
            finally:
                self.source.close()

    def stored(self, family: Family) -> list[Variant]:
        """Those in the program cache or in the saved file, newest first."""
        try:
            self._settle(family, Samples())
        except NeedsInputs:
            return []
        return [self.fit.built.pop(family)] if family in self.fit.built else self._stored(family)

    def build_blind(self, family: Family, is_late: bool = False) -> Variant | None:
        """A variant for no call in particular, or None if tracing needs a call's inputs."""
        if self._needs_inputs(family):
            return None
        try:
            return (self.build_late if is_late else self.build)(family, Samples())
        except NeedsInputs:
            if self._is_cached(family):
                self.programs.enlist(self.name_of(family))
            return None

    def build_late(self, family: Family, samples: Samples) -> Variant:
        """`build`, for a model that is already loaded."""
        if not (self.config.compile_after_load or family.interpreted):
            raise RunError(
                f"compile_after_load is off, and a new variant is needed: "
                f"{samples.cause or family.describe()}. Run such inputs once with it on, as "
                "`engine compile --inputs` does"
            )
        return self.build(family, samples)

    def build(self, family: Family, samples: Samples) -> Variant:
        with self.reading():
            self._settle(family, samples)
            if family in self.fit.built:
                return self.fit.built.pop(family)
            program: Code | Module
            if family.interpreted:
                program, _ = self._trace(family, samples)
                for value in program.constants():
                    value.data = None if value.data is None else detached(value.data)
            else:
                code = self._lower(family, *self._trace(family, samples), self.fit.partition)
                program = code = self._finished(family, code)
                self._report(family, samples)
                if _is_large(code):
                    trim_heap()
        return Variant(lambda: program)

    def compile_kernels(self, code: Code, cache: DiskCache) -> None:
        for index, device in enumerate(code.devices):
            self.target(device).compile(code.kernels(index), cache, self._progress)

    def _report(self, family: Family, samples: Samples) -> None:
        name = self.source.description.name
        _log.info("compiled a variant of %r: %s", name, samples.cause or family.describe())

    def _stored(self, family: Family) -> list[Variant]:
        reads: list[Callable[[], Code | None]] = []
        if self._is_cached(family):
            names = self.programs.listed(self.name_of(family)) or ()
            reads += [partial(self.programs.load, name) for name in names]
        if isinstance(self.source, SavedSource):
            sections = self.source.listed(self.key, self.name_of(family))
            reads += [partial(self.source.load, section, self.programs) for section in sections]
        return list(map(Variant, reads))

    def _needs_inputs(self, family: Family) -> bool:
        return self._is_cached(family) and self.programs.listed(self.name_of(family)) == []

    def _settle(self, family: Family, samples: Samples) -> None:
        """Decides, once for all variants, what goes to which device."""
        if self.fit.is_settled:
            return
        with COMPILE_LOCK:
            fit, subject = self.fit, self.fit.subject(family, samples)
            codes = (variant.program for variant in reversed(self._stored(subject)))
            whole = next((code for code in codes if isinstance(code, Code)), None)
            if fit.is_settled or (whole is not None and fit.accept(whole)):
                return
            disk = DiskCache(self.cache.directory, self.cache.limit)
            key = f"partition {self.source.identity} {self.key} {subject} {fit.key()}"
            is_cached = self._is_cached(subject)
            if is_cached and fit.recall(disk.get(key)):
                return
            if samples.inputs is None and self._needs_inputs(subject):
                raise NeedsInputs("the model is divided at its first call")
            with self.reading():
                module, lent = self._trace(subject, samples)
                code = fit.search(module, partial(self._lower, subject, module, lent), whole)
                del module
                if code is not whole:
                    code = self._finished(subject, code)
                    self._report(subject, samples)
                    fit.built[subject] = Variant(lambda: code)
            if is_cached and fit.partition is not None:
                disk.put(key, fit.record())

    def _trace(self, family: Family, samples: Samples) -> tuple[Module, frozenset[str]]:
        """The module, and the parameters that it may write to."""
        module = repinned(self.source.trace(samples, family.overridden), self.moves)
        module = module.giving(family.wanted) if family.wanted else module
        if family.carrying is None:
            return module, frozenset()
        from engine.passes.inplace_cache import for_stream

        return for_stream(module, family.carrying)

    def _lower(
        self, family: Family, module: Module, lent: frozenset[str], partition: Partition | None
    ) -> Code:
        from engine.lowering.compiler import compile_module

        return compile_module(
            module, self.config, arch=self.arch, split=family.split, lent=lent, partition=partition
        )

    def _finished(self, family: Family, code: Code) -> Code:
        """Stores the code and its weights while its kernels are compiled."""
        self.source.close()
        if _is_large(code):
            gc.collect()  # The graph has cycles, which hold the original weights.
            drop_pages(constant.array for constant in code.constants)
        with Crew() as crew:
            if self._is_cached(family):
                keep = partial(self.programs.store, self.name_of(family), code, crew.poll)
            else:
                keep = partial(with_constants, code, detached)
            kept = crew.start(keep)
            self.compile_kernels(code, self.cache)
            return kept.result()

    def _is_cached(self, family: Family) -> bool:
        # Nothing can tell whether a user's operator still means what it did.
        is_stable = USER_DOMAINS.isdisjoint(self.source.description.domains)
        return is_stable and self.source.identity is not None and not family.interpreted


def _is_large(code: Code) -> bool:
    return sum(constant.array.nbytes for constant in code.constants) > _COLLECT_BYTES


def _target(config: Config, arch: str | None, device: str) -> Target:
    kind = device.partition(":")[0]
    if arch is None or kind != config.device.partition(":")[0]:
        return get_device(device).target(config.precision)
    return get_backend(kind).target(arch, config.precision)


@cache
def _warn_of_precision(device: str, precision: str) -> None:
    warnings.warn(f"{device} cannot use precision {precision}, and computes in fp32", stacklevel=2)
