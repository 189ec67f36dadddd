"""Runs a model in ONNX Runtime, as the baseline of `engine bench` and `engine compare`."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from engine.errors import ConfigError, RunError

#: Takes inputs by name, and gives the outputs in order.
Runner = Callable[[Mapping[str, Any]], list[Any]]


def onnx_file(model: str) -> str:
    """The local path of a model that the engine has already read."""
    # A trial of ONNX Runtime must not have the engine in its memory or its start.
    from engine.files.hub import locate
    from engine.files.mapped import MappedFile
    from engine.frontends.file_types import is_checkpoint
    from engine.runtime.compilation.loader import model_file
    from engine.storage.container import is_container

    model = model_file(model)
    file_system, within = locate(model)
    path = file_system.fetch(within)
    if is_checkpoint(file := MappedFile(path)):
        raise ConfigError(
            f"ONNX Runtime cannot run {model}, which is a checkpoint: give an ONNX export instead"
        )
    if is_container(file):
        raise ConfigError(f"ONNX Runtime cannot read {model}: give the ONNX file instead")
    return str(path)


def open_onnxruntime(path: str, threads: int | None) -> Runner:
    """On the CPU, and with its usage reports turned off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError:
        raise ConfigError("ONNX Runtime is not installed: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    # Its errors share no base class, and cannot be pickled.
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise RunError(f"ONNX Runtime cannot load the model: {error}") from None

    def run(feed: Mapping[str, Any]) -> list[Any]:
        try:
            outputs: list[Any] = session.run(None, feed)
        except Exception as error:
            raise RunError(f"ONNX Runtime cannot run the model: {error}") from None
        return outputs

    return run
