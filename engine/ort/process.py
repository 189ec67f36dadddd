"""ONNX Runtime's functions that concern the whole process."""

from engine import __version__
from engine.host_functions import seed_keys
from engine.ort.options import warn_unused

#: The release of ONNX Runtime whose interface this follows.
VERSION = "1.32.0"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Tensor Engine {__version__}, with the interface of ONNX Runtime {VERSION}"


def set_seed(seed: int) -> None:
    """Seeds the random operators that have no seed of their own."""
    seed_keys(seed)


def has_collective_ops() -> bool:
    return False


def set_default_logger_severity(severity: int) -> None:
    warn_unused("set_default_logger_severity")


def set_default_logger_verbosity(verbosity: int) -> None:
    warn_unused("set_default_logger_verbosity")


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    warn_unused("set_global_thread_pool_sizes")


def preload_dlls(*_: object, **__: object) -> None:
    warn_unused("preload_dlls")


def disable_telemetry_events() -> None:
    """Does nothing: Tensor Engine reports to nobody."""


def enable_telemetry_events() -> None:
    warn_unused("enable_telemetry_events")
