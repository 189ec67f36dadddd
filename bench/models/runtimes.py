"""Opens a model in the engine or a peer: on the CPU, in float32, with usage reports off."""

import importlib.util
import sys
from collections.abc import Callable

from engine.cli.peer import Runner, open_onnxruntime


def open_engine(path: str, threads: int) -> Runner:
    import engine

    return engine.load(path, device="cpu", threads=threads).run


def open_openvino(path: str, threads: int) -> Runner:
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its silent stub.
    import openvino

    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda feed: list(request.infer(feed).values())


RUNTIMES: dict[str, Callable[[str, int], Runner]] = {
    "engine": open_engine,
    "onnxruntime": open_onnxruntime,
    "openvino": open_openvino,
}


def installed() -> list[str]:
    return [name for name in RUNTIMES if importlib.util.find_spec(name)]
