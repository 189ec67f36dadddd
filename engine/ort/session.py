"""InferenceSession, over `engine.load`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.errors import InputError
from engine.executable import Origin
from engine.inputs import Port, unknown_name
from engine.model import Model, load
from engine.ort.options import RunOptions, SessionOptions, warn_unused
from engine.ort.providers import Provider, choose, provider_of
from engine.ort.values import IOBinding, OrtValue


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
        self._options = replace(sess_options or SessionOptions())
        self._load(path_or_bytes, providers, provider_options)
        self._positions = {port.name: n for n, port in enumerate(self.model.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Returns the named outputs, or with None all of them."""
        if run_options is None:
            results = self.model.run(input_feed)
        else:
            results = self.model.invoke("main", input_feed, poll=run_options.start())
        return self._select(output_names, results) if output_names else results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: given.value for name, given in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feed, run_options)))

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
        iobinding.run(self.model, run_options)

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

    def _select(self, names: Sequence[str], results: list[Any]) -> list[Any]:
        try:
            return [results[self._positions[name]] for name in names]
        except KeyError as error:
            if isinstance(names, str):
                raise InputError(f"output_names must be a list, such as [{names!r}]") from None
            raise InputError(unknown_name("output", error.args[0], self.model.outputs)) from None


def _node_args(ports: Sequence[Port]) -> list[NodeArg]:
    return [NodeArg(port.name, port.type, list(port.shape or ())) for port in ports]
