"""Executables: a program with the variants compiled for it so far. They hold no device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from devices.device import Progress, Target
from devices.registry import get_device
from engine import _restore
from engine.config import HOST, Config
from engine.files.mapped import PathLike
from engine.frontends.sources import Source
from engine.runtime.compilation import pickling, saving
from engine.runtime.compilation.compiler import Compiler
from engine.runtime.compilation.variants import CallKind
from engine.vm.code import Code

if TYPE_CHECKING:
    from engine.vm.metadata import Metadata


class Executable:
    """Make one with `engine.compile`. Run it with `engine.load` or `engine.VirtualMachine`."""

    def __init__(
        self,
        source: Source,
        config: Config,
        arch: str | None = None,
        progress: Progress | None = None,
        device_map: Mapping[str, str] | None = None,
    ) -> None:
        """`device_map` renames the devices that a module pins its parameters to."""
        if config.executor == "interpreter":
            config = replace(config, device=HOST, placement=(), overflow=None)
        elif arch is None or config.device == "auto":
            name, overflow = get_device(config.device).name, config.overflow
            if config.device == "auto" and overflow is None and name != HOST:
                overflow = ("auto",)
            config = replace(config, device=name, overflow=overflow)
        self.source, self.config, self.arch = source, config, arch
        self.description = source.description
        self.compiler = Compiler(source, config, arch, progress, device_map or {})

    @property
    def code(self) -> Code | None:
        """The bytecode for an ordinary call, or None if it depends on the inputs of a call."""
        variant = self.compiler.first(CallKind())
        return variant.program if variant and isinstance(variant.program, Code) else None

    @property
    def metadata(self) -> Metadata:
        """Its functions, inputs, outputs, devices, constants and workspace sizes."""
        from engine.vm.metadata import metadata_of  # Its records are slow to define.

        return metadata_of(self.description, self.code, self.config.device)

    def save(
        self,
        path: PathLike,
        *,
        late_bound: int | None = None,
        constants: PathLike | None = None,
        portable: bool = False,
    ) -> None:
        """Writes one file that needs no other, replacing `path` only when it is complete.

        Weights of at least `late_bound` bytes are left out, to be given to `engine.load` as
        `constants`. If `constants` is a path here, they are written there. A `portable` file has
        nothing compiled, so it holds the weights once, and compiles where it is first loaded.
        """
        saving.save(self.compiler, path, late_bound, constants, portable)

    def target(self, device: str) -> Target:
        """The code generator for a device."""
        return self.compiler.target(device)

    def __reduce__(self) -> tuple[Any, ...]:
        data = pickling.of_source(self.source), pickling.of_config(self.config)
        return _restore, ("Executable", *data, self.arch, self.compiler.device_map)

    @classmethod
    def _unpickle(
        cls, source: Any, settings: dict[str, Any], arch: str | None, device_map: dict[str, str]
    ) -> Executable:
        config = Config(**settings)
        return cls(pickling.source_from(source, config), config, arch, None, device_map)
