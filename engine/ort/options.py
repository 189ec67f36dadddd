"""ONNX Runtime's options. Each becomes a setting of the engine, or warns once that it cannot."""

import sys
import warnings
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cache
from traceback import walk_stack
from typing import Any, NoReturn

from devices.device import Poll
from engine.errors import CancelledError, UnsupportedError

#: The attributes of the options that have an effect, or are not options.
_USED = {"intra_op_num_threads", "enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"}
_USED |= {"enable_profiling", "profile_file_prefix", "terminate", "_entries"}

_warned: set[str] = set()


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def warn(message: str) -> None:
    """The warning points at the line that called into this package."""
    modules = (frame.f_globals.get("__package__") for frame, _ in walk_stack(sys._getframe()))
    depth = next((n for n, package in enumerate(modules) if package != __package__), 0)
    warnings.warn(message, stacklevel=depth + 1)


def warn_unused(option: str) -> None:
    if option not in _warned:
        _warned.add(option)
        warn(f"{option} has no effect in Tensor Engine")


@cache
def _ignored_defaults(kind: type) -> list[tuple[str, Any]]:
    return [(option.name, option.default) for option in fields(kind) if option.name not in _USED]


def _warn_of_changes(options: Any) -> None:
    for name, default in _ignored_defaults(options.__class__):
        if getattr(options, name) != default:
            warn_unused(f"{type(options).__name__}.{name}")


@dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        warn_unused(f"the session config entry {key!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        warn_unused("overriding a free dimension")

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    # Ignoring these would change the answers.
    def add_initializer(self, *_: object) -> NoReturn:
        raise UnsupportedError("list the initialiser among the graph's inputs, and feed it to run")

    add_external_initializers = add_initializer

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise UnsupportedError("native operator libraries cannot be loaded; use engine.operator")

    def settings(self) -> dict[str, Any]:
        """The arguments of `engine.load` that stand for the options that were changed."""
        _warn_of_changes(self)
        settings: dict[str, Any] = {"threads": self.intra_op_num_threads or None}
        if not self.enable_cpu_mem_arena:
            settings["devices"] = {"cpu": {"allocator": "naive"}}
        if not (self.enable_mem_pattern and self.enable_mem_reuse):
            settings["plan_memory"] = False
        return settings


@dataclass(slots=True)
class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        warn_unused(f"the run config entry {key!r}")
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]

    def start(self) -> Poll:
        """Called as a run begins; returns what the run polls."""
        _warn_of_changes(self)
        return self._poll

    def _poll(self) -> None:
        if self.terminate:
            raise CancelledError("the run was stopped, because RunOptions.terminate is set")


def set_default_logger_severity(severity: int) -> None:
    warn_unused("set_default_logger_severity")


def set_default_logger_verbosity(verbosity: int) -> None:
    warn_unused("set_default_logger_verbosity")


def preload_dlls(*_: object, **__: object) -> None:
    warn_unused("preload_dlls")


def disable_telemetry_events() -> None:
    """Does nothing: Tensor Engine reports to nobody."""
