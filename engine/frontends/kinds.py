"""Tells which front end reads a model's file."""

from pathlib import Path

from devices.cache import DiskCache
from engine.files.held import Folder, HeldFile
from engine.frontends.sources import OnnxSource

#: The file by which a checkpoint is named.
CONFIG = "config.json"
#: How the name of a saved executable ends.
SAVED_SUFFIX = ".engine"


def source_in(file: HeldFile, folder: Folder, cache: DiskCache) -> OnnxSource:
    """An ONNX model, or a checkpoint, which is made into one."""
    if Path(file.label).name != CONFIG:
        return OnnxSource(file, folder, cache)
    from engine.frontends.checkpoints.source import CheckpointSource

    return CheckpointSource(file, folder, cache)
