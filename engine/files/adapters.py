"""A PEFT adapter beside a model changes its answers, so the model is not loaded without it."""

import posixpath

from engine.errors import ModelError, UnsupportedError
from engine.files.folder import FileSystem

ADAPTER = "adapter_config.json"


def refuse_adapter(files: FileSystem, folder: str, label: str) -> None:
    above, name = posixpath.split(folder)
    # Exports lie in onnx/, below the files that describe them.
    if _has_adapter(files, folder) or (name == "onnx" and _has_adapter(files, above)):
        raise UnsupportedError(
            f"{label} comes with an adapter ({ADAPTER}), which is applied only if you ask. Give "
            "its folder as adapter= (--adapter) with the base model, or move it away to run without"
        )


def _has_adapter(files: FileSystem, folder: str) -> bool:
    path = posixpath.join(folder, ADAPTER)
    try:
        return files.is_file(path)
    except ModelError:  # A mirror of the Hub may give files and no list of them.
        try:
            return files.fetch(path).is_file()
        except ModelError:
            return False
