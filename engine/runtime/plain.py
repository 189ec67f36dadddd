"""Sources and settings as the plain data of a pickle. Later releases must go on reading these."""

from dataclasses import asdict
from typing import Any

from devices.cache import DiskCache
from engine.config import Config
from engine.files.held import Folder, HeldFile
from engine.frontends.kinds import source_in
from engine.frontends.saved import SavedSource
from engine.frontends.sources import ModuleSource, OnnxSource, Source


def of_config(config: Config) -> dict[str, Any]:
    """The arguments of an equal Config."""
    return asdict(config) | {"cache_dir": str(config.cache_dir)}


def of_source(source: Source) -> Any:
    """A source of any other kind is left to pickle itself."""
    if isinstance(source, OnnxSource):
        file, beside = source.files()
        return "model", file.plain(), {location: data.plain() for location, data in beside.items()}
    if isinstance(source, SavedSource):
        file, constants = source.files()
        supplied = constants.plain() if isinstance(constants, HeldFile) else constants
        return "saved", file.plain(), supplied
    return ("module", source.encoded()) if isinstance(source, ModuleSource) else source


def source_from(data: Any, config: Config) -> Source:
    if isinstance(data, Source):
        return data
    kind, first, *rest = data
    if kind == "module":
        return ModuleSource.decoded(first)
    file, (second,) = HeldFile.from_plain(*first), rest
    if kind == "saved":
        is_arrays = isinstance(second, dict)
        return SavedSource(file, second if is_arrays else HeldFile.from_plain(*second))
    folder = _Pickled({location: HeldFile.from_plain(*held) for location, held in second.items()})
    return source_in(file, folder, DiskCache(config.cache_dir, config.cache_limit))


class _Pickled(Folder):
    """A folder that has only the files that were open in it."""

    def __init__(self, files: dict[str, HeldFile]) -> None:
        super().__init__(None)
        self._kept = files

    def open(self, location: str) -> HeldFile:
        if location in self._kept:
            self.files[location] = self._kept[location]
        return super().open(location)
