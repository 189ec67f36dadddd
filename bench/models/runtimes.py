"""Opens a model in the engine or a peer: on the CPU, with usage reports off."""

import sys
from collections.abc import Callable

from engine.tools.peer import Runner, open_onnxruntime

#: Takes a model's path, the threads and the precision.
Opener = Callable[[str, int, str], Runner]


def open_engine(path: str, threads: int, precision: str) -> Runner:
    import engine

    return engine.load(path, device="cpu", threads=threads, precision=precision).run


def open_openvino(path: str, threads: int, precision: str) -> Runner:
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its silent stub.
    import openvino

    hint = "bf16" if precision == "bf16" else "f32"
    options = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).values())


RUNTIMES: dict[str, Opener] = {
    "engine": open_engine,
    "onnxruntime": lambda path, threads, precision: open_onnxruntime(path, threads),
    "openvino": open_openvino,
}
