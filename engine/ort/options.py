"""ONNX Runtime's options. Each becomes a setting of the engine, or warns once that it cannot."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cache
from numbers import Integral
from traceback import walk_stack
from typing import Any, NoReturn

from devices.device import Poll
from engine.errors import CancelledError, ConfigError, UnsupportedError
from engine.ort.edits import Edits

#: The attributes of the options that have an effect, or are not options.
_USED = {"intra_op_num_threads", "enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"}
_USED |= {"enable_profiling", "profile_file_prefix", "terminate", "_entries"}
_USED |= {"optimized_model_filepath", "only_execute_path_to_fetches", "_edits"}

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


class Switch:
    #: Whether a library takes this for ONNX Runtime. Its user could do nothing about its options.
    is_installed = False


def warn_unused(option: str) -> None:
    if option not in _warned and not Switch.is_installed:
        _warned.add(option)
        warn(f"{option} has no effect in Tensor Engine")


@cache
def _ignored_defaults(kind: type) -> list[tuple[str, Any]]:
    return [(option.name, option.default) for option in fields(kind) if option.name not in _USED]


def _warn_of_changes(options: Any, *used: str) -> None:
    for name, default in _ignored_defaults(options.__class__):
        if getattr(options, name) != default and name not in used:
            warn_unused(f"{type(options).__name__}.{name}")


def _size(name: str, size: int) -> int:
    if not isinstance(size, Integral) or not 0 <= int(size) < 1 << 63:
        raise ConfigError(f"the size {name!r} must be a whole number from 0, not {size!r}")
    return int(size)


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
    _edits: Edits = field(default_factory=Edits, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        warn_unused(f"the session config entry {key!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._edits.sizes[name] = _size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._edits.roles[denotation] = _size(denotation, size)

    def add_initializer(self, name: str, ort_value: Any) -> None:
        """A session takes the value that it has when the session is made."""
        if name in self._edits.weights:
            raise ConfigError(f"the initialiser {name!r} is given twice")
        self._edits.weights[name] = ort_value

    def add_external_initializers(self, names: Sequence[str], ort_values: Sequence[Any]) -> None:
        if len(names) != len(ort_values):
            raise ConfigError(f"there are {len(names)} names for {len(ort_values)} values")
        for name, value in zip(names, ort_values):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._edits.files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise UnsupportedError("native operator libraries cannot be loaded; use engine.operator")

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """An earlier release's pickle has fewer fields."""
        SessionOptions.__init__(self, **state[1])

    def settings(self) -> dict[str, Any]:
        """The arguments of `engine.load` that stand for the options that were changed."""
        _warn_of_changes(self, *["graph_optimization_level"] * bool(self.optimized_model_filepath))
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
