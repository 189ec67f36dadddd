"""InferenceSession, over `engine.load`."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, SupportsIndex

from engine import _restore
from engine.errors import ConfigError
from engine.graph.ports import Port
from engine.loading import load
from engine.ort.core import Core
from engine.ort.edits import write_optimised
from engine.ort.errors import as_both
from engine.ort.options import RunOptions, SessionOptions, warn_unused
from engine.ort.providers import Provider, choose, provider_of
from engine.ort.values import IOBinding, OrtValue
from engine.runtime.compilation.loader import Origin
from engine.runtime.model import Model

#: What a session keeps in itself. ONNX Runtime has these names too, so no subclass takes them.
_OWN = ("_sess", "_sess_options", "_model_path", "_model_bytes")


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class _EngineModel:
    """Unlike a property, it gives way to a subclass that has a `model` of its own."""

    def __get__(self, session: "InferenceSession", _: object = None) -> Model:
        return session._sess.model


class InferenceSession:
    """With no `providers`, the engine's own config picks the device. `model` is the engine's."""

    model = _EngineModel()
    _model_path: str | None = None
    _model_bytes: bytes | None = None

    def __init__(
        self,
        path_or_bytes: Origin,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **others: object,
    ) -> None:
        for name in others:
            warn_unused(f"the argument {name!r} of InferenceSession")
        if isinstance(path_or_bytes, str | os.PathLike):
            self._model_path = os.fspath(path_or_bytes)
        elif isinstance(path_or_bytes, bytes):
            self._model_bytes = path_or_bytes
        try:
            if not isinstance(sess_options, SessionOptions | None):
                raise ConfigError(f"sess_options must be engine.ort's, not {type(sess_options)}")
            options = self._sess_options = replace(sess_options or SessionOptions())
            self._sess = _open(
                options._edits.applied(path_or_bytes), options, providers, provider_options
            )
            if path := options.optimized_model_filepath:
                simplify = bool(options.graph_optimization_level)
                write_optimised(self._sess.model.executable, Path(path), simplify)
        except Exception as error:
            raise as_both(error) from error.__cause__

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Returns the named outputs, or with None all of them, in host memory."""
        core = self._sess
        try:
            if output_names or run_options or core.profiler:
                return core.invoke(output_names, input_feed, run_options, None, True)
            return core.model.run(input_feed, to_host=True)
        except Exception as error:
            raise as_both(error) from error.__cause__

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: given.value for name, given in input_dict_ort_values.items()}
        try:
            return list(map(OrtValue, self._sess.invoke(output_names, feed, run_options)))
        except Exception as error:
            raise as_both(error) from error.__cause__

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs it, and calls `callback(results, user_data, error text or "")`."""

        def work() -> None:
            try:
                results, fault = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                results, fault = [], f"{type(error).__name__}: {error}"
            callback(results, user_data, fault)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        try:
            iobinding.run(partial(self._sess.invoke, run_options=run_options))
        except Exception as error:
            raise as_both(error) from error.__cause__

    def end_profiling(self) -> str:
        """Writes the runs so far as a trace, and returns its path, or "" if none was recorded."""
        if (profiler := self._sess.profiler) is None:
            return ""
        path = (
            f"{self._sess_options.profile_file_prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        )
        profiler.save_trace(path)
        self._sess.profiler = None
        return path

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self._sess.model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._sess.model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self._sess.model.signature().overridable)

    def get_modelmeta(self) -> ModelMetadata:
        about = self._sess.model.executable.description
        return ModelMetadata(
            about.producer,
            about.name,
            about.domain,
            about.doc,
            about.graph_doc,
            about.version,
            dict(about.properties),
        )

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The main device's first. The CPU's is always there, since host functions run on it."""
        placed = [device for _, device in self._sess.model.config.placement]
        return list(dict.fromkeys(map(provider_of, [self._sess.model.device, *placed, "cpu"])))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        main, *others = self.get_providers()
        return {main: dict(self._sess.options)} | {name: {} for name in others}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._sess = _open(
            self._sess.model.executable, self._sess_options, providers, provider_options
        )

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails never moves to another provider."""

    def enable_fallback(self) -> None:
        warn_unused("enable_fallback")

    @property
    def _providers(self) -> list[str]:
        return InferenceSession.get_providers(self)

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return InferenceSession.get_provider_options(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        kind = type(self)
        if kind.__getstate__ is not object.__getstate__ or kind.__reduce__ is not object.__reduce__:
            return super().__reduce_ex__(protocol)  # The subclass has its own way.
        # The edits are already in the model.
        values = ((f.name, getattr(self._sess_options, f.name)) for f in fields(SessionOptions))
        options = {n: int(v) if isinstance(v, IntEnum) else v for n, v in values if n != "_edits"}
        core, subclass = self._sess, None if kind is InferenceSession else kind
        data = core.model, options, core.options, core.profiler, self._model_path, subclass
        added = {name: value for name, value in vars(self).items() if name not in _OWN}
        return _restore, ("ort.InferenceSession", *data), added or None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_positions" in state:  # The first release pickled a session's attributes.
            del state["_positions"]
            core = Core(*map(state.pop, ("model", "_provider_options", "_profiler")))
            state |= {"_sess": core, "_sess_options": state.pop("_options")}
        vars(self).update(state)

    @classmethod
    def _unpickle(
        cls,
        model: Model,
        options: dict[str, Any],
        provider_options: dict[str, str],
        profiler: Any,
        path: str | None = None,
        subclass: "type[InferenceSession] | None" = None,
    ) -> "InferenceSession":
        session = object.__new__(subclass or cls)
        session._sess, session._model_path = Core(model, provider_options, profiler), path
        session._sess_options = SessionOptions()
        for name, value in options.items():
            if (default := getattr(session._sess_options, name)) != value:
                chosen = type(default)(value) if isinstance(default, IntEnum) else value
                setattr(session._sess_options, name, chosen)
        return session


def _open(
    origin: Origin,
    options: SessionOptions,
    providers: Sequence[Provider] | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
) -> Core:
    general = options.settings()
    chosen, given = choose(providers, provider_options)
    devices = general.get("devices", {}) | chosen.get("devices", {})
    model = load(origin, **general | chosen | {"devices": devices})
    if not options.enable_profiling:
        return Core(model, given, None)
    from engine.tools.profiler import Profiler

    return Core(model, given, Profiler(model))


def _node_args(ports: Sequence[Port]) -> list[NodeArg]:
    return [NodeArg(port.name, port.type, list(port.shape or ())) for port in ports]
