"""InferenceSession, over `engine.load`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any

from engine import _restore
from engine.config import HOST
from engine.errors import ConfigError, InputError
from engine.graph.inputs import unknown_name
from engine.graph.ports import Port
from engine.ort.options import RunOptions, SessionOptions, warn_unused
from engine.ort.providers import Provider, choose, provider_of
from engine.ort.values import IOBinding, OrtValue
from engine.runtime.model import Model, load
from engine.runtime.opening import Origin

if TYPE_CHECKING:
    from engine.tools.profiler import Profiler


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


class InferenceSession:
    """With no `providers`, the engine's own config picks the device. `model` is the engine's."""

    _profiler: "Profiler | None"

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
        if not isinstance(sess_options, SessionOptions | None):
            raise ConfigError(f"sess_options must be engine.ort's, not {type(sess_options)}")
        self._options = replace(sess_options or SessionOptions())
        self._load(path_or_bytes, providers, provider_options)
        self._positions = {port.name: n for n, port in enumerate(self.model.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Returns the named outputs, or with None all of them, in host memory."""
        if self._profiler is None:
            poll = None if run_options is None else run_options.start()
            results = self.model.run(input_feed, poll=poll, to_host=True)
        else:
            results = self._invoke(input_feed, run_options, to_host=True)
        return self._select(output_names, results) if output_names else results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: given.value for name, given in input_dict_ort_values.items()}
        results = self._invoke(feed, run_options)
        return list(map(OrtValue, self._select(output_names, results) if output_names else results))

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
        iobinding.run(partial(self._invoke, run_options=run_options))

    def end_profiling(self) -> str:
        """Writes the runs so far as a trace, and returns its path, or "" if none was recorded."""
        if (profiler := self._profiler) is None:
            return ""
        path = f"{self._options.profile_file_prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        profiler.save_trace(path)
        self._profiler = None
        return path

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self.model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self.model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self.model.signature().overridable)

    def get_modelmeta(self) -> ModelMetadata:
        about = self.model.executable.description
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
        return self._options

    def get_providers(self) -> list[str]:
        """The main device's first. The CPU's is always there, since host functions run on it."""
        placed = [device for _, device in self.model.config.placement]
        return list(dict.fromkeys(map(provider_of, [self.model.device, *placed, "cpu"])))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        main, *others = self.get_providers()
        return {main: dict(self._provider_options)} | {name: {} for name in others}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._load(self.model.executable, providers, provider_options)

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails never moves to another provider."""

    def enable_fallback(self) -> None:
        warn_unused("enable_fallback")

    def __reduce__(self) -> tuple[Any, ...]:
        fields = asdict(self._options).items()
        options = {name: int(v) if isinstance(v, IntEnum) else v for name, v in fields}
        data = self.model, options, self._provider_options, self._profiler
        return _restore, ("ort.InferenceSession", *data)

    @classmethod
    def _from_plain(cls, model: Model, options: dict[str, Any], *rest: Any) -> "InferenceSession":
        session = cls.__new__(cls)
        session.model, session._options = model, SessionOptions()
        for name, value in options.items():
            if (usual := getattr(session._options, name)) != value:
                chosen = type(usual)(value) if isinstance(usual, IntEnum) else value
                setattr(session._options, name, chosen)
        session._provider_options, session._profiler = rest
        session._positions = {port.name: n for n, port in enumerate(model.outputs)}
        return session

    def _load(
        self,
        origin: Origin,
        providers: Sequence[Provider] | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
    ) -> None:
        general = self._options.settings()
        chosen, options = choose(providers, provider_options)
        devices = general.get("devices", {}) | chosen.get("devices", {})
        self.model: Model = load(origin, **general | chosen | {"devices": devices})
        self._provider_options = options
        self._profiler = None
        if self._options.enable_profiling:
            from engine.tools import profiler

            self._profiler = profiler.Profiler(self.model)

    def _invoke(
        self, feed: Mapping[str, Any], run_options: RunOptions | None, **options: Any
    ) -> list[Any]:
        poll = None if run_options is None else run_options.start()
        if (profiler := self._profiler) is not None:
            return profiler.run(feed, poll=poll, **options)
        if (
            options.get("outputs") is None
            and self.model.device == HOST
            and not self.model.config.placement
        ):
            return self.model.run(feed, poll=poll)  # Every result is in host memory anyway.
        return self.model.invoke("main", feed, poll=poll, **options)

    def _select(self, names: Sequence[str], results: list[Any]) -> list[Any]:
        if type(names) is str:
            raise InputError(f"output_names must be a list, such as [{names!r}]")
        try:
            return [results[self._positions[name]] for name in names]
        except KeyError as error:
            raise InputError(unknown_name("output", error.args[0], self.model.outputs)) from None


def _node_args(ports: Sequence[Port]) -> list[NodeArg]:
    return [NodeArg(port.name, port.type, list(port.shape or ())) for port in ports]
