"""A checkpoint's files as a source of programs. If the cache has met its config, it is not traced
until it has to be compiled."""

from collections.abc import Collection, Mapping

from devices.cache import DiskCache
from devices.system.garbage import collecting_seldom
from engine.families import REGISTERED
from engine.files.documents import Document
from engine.files.folder import Folder
from engine.files.mapped import MappedFile
from engine.frontends.checkpoints.safetensors import Safetensors, open_shards
from engine.frontends.sources import Source, release
from engine.graph.guards import Samples
from engine.graph.nodes import Module
from engine.storage.codec import decode, encode
from engine.storage.saved import Portable


class CheckpointSource(Source):
    def __init__(self, file: MappedFile, folder: Folder, cache: DiskCache) -> None:
        self._file, self._folder = file, folder
        self._graph: Source | None = None
        self._config = Document.parse(file.read(0, file.size), file.label)
        is_stable = self._config.get("model_type", str) not in REGISTERED
        key = f"checkpoint description {release()} {file.digest(cache)}"
        if (known := cache.get(key) if is_stable else None) is None:
            from engine.frontends.checkpoints.tracing import family_of

            family_of(self._config)  # A model is refused before its weights are downloaded.
        self._shards = open_shards(folder, self._config)
        digests = " ".join(held.digest(cache) for held in (file, *self._shards))
        self.identity = digests if is_stable else None
        self.description = self._traced().description if known is None else decode(known)
        if known is None and is_stable:
            cache.put(key, encode(self.description))

    def trace(self, samples: Samples, overridden: Collection[str] = ()) -> Module:
        return self._traced().trace(samples)

    def portable(self) -> Portable:
        return self._traced().portable()

    def close(self) -> None:
        self._graph = None

    def files(self) -> tuple[MappedFile, Mapping[str, MappedFile]]:
        """The config, and the other files by their names."""
        return self._file, self._folder.files

    def _traced(self) -> Source:
        from engine.frontends.checkpoints.tracing import TracedCheckpoint

        if self._graph is None:
            with collecting_seldom():
                self._graph = TracedCheckpoint(self._config, Safetensors(self._shards))
        return self._graph
