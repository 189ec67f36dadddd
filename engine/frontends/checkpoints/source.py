"""A checkpoint as a source of programs, which is cached, saved and pickled as an ONNX model is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devices.cache import DiskCache
from engine.files.documents import Document
from engine.files.held import Folder, HeldFile
from engine.frontends.checkpoints.architecture import Architecture
from engine.frontends.checkpoints.tensors import Tensors, open_shards
from engine.frontends.sources import OnnxSource

if TYPE_CHECKING:
    from engine.frontends.onnx.importer import OnnxGraph


class CheckpointSource(OnnxSource):
    def __init__(self, config: HeldFile, folder: Folder, cache: DiskCache) -> None:
        self._config = Document.parse(config.read(0, config.size), config.label)
        Architecture.read(self._config)  # A model is refused before its weights are downloaded.
        self._shards = open_shards(folder)
        super().__init__(config, folder, cache)

    def _parse(self) -> OnnxGraph:
        from engine.frontends.checkpoints.decoder import write_decoder
        from engine.frontends.onnx.importer import OnnxGraph

        model, weights = write_decoder(self._config, Tensors(self._shards))
        return OnnxGraph(model, None, weights)
