"""Execution providers, which are the kinds of device under ONNX Runtime's names."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from devices import DeviceError, registry
from engine.errors import ConfigError
from engine.ort.options import Switch, warn, warn_unused

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

_SUFFIX = "ExecutionProvider"


def provider_of(device: str) -> str:
    return device.partition(":")[0].upper() + _SUFFIX


def get_all_providers() -> list[str]:
    return [provider_of(backend.kind) for backend in registry.backends()]


def get_available_providers() -> list[str]:
    """Those that can really be used on this machine, the preferred one first."""
    return list(dict.fromkeys(provider_of(device.name) for device in registry.survey()[0]))


def get_device() -> str:
    return "CPU" if registry.get_device("auto").name == "cpu" else "GPU"


def choose(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings and the options of the first provider that is here. Skipping one warns."""
    if not providers:
        return {}, {}
    if isinstance(providers, str):
        raise ConfigError(f"providers must be a list, such as [{providers!r}]")
    if options and len(options) != len(providers):
        raise ConfigError("providers and provider_options must have the same length")
    reasons = []
    listed = list(zip(providers, options or [{}] * len(providers)))
    for provider, extra in listed + [(provider_of("cpu"), {})] * Switch.is_installed:
        name, given = _name_and_options(provider, extra)
        kind, number = name.removesuffix(_SUFFIX).lower(), str(given.get("device_id", 0))
        if not number.isdecimal():
            raise ConfigError(f"device_id: expected a device's number, not {number!r}")
        device = f"{kind}:{int(number)}" if int(number) else kind
        try:
            device = device if device == "cpu" else registry.get_device(device).name
        except DeviceError as error:
            reasons.append(f"{name} cannot be used: {error}")
            continue
        for reason in reasons:
            warn(f"{reason}. Using {name}.")
        return _settings(device, name, given), {k: str(v) for k, v in given.items()}
    raise DeviceError("; ".join(reasons))


def _name_and_options(provider: object, extra: object) -> tuple[str, Mapping[str, Any]]:
    match (provider, extra or {}) if isinstance(provider, str) else provider:
        case str(name), Mapping() as options:
            return name, options
    raise ConfigError(f"a provider is a name, with a dict of options or not; got {provider!r}")


def _settings(device: str, provider: str, options: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"device": device}
    for key, value in options.items():
        if key == "gpu_mem_limit":
            settings["devices"] = {device: {"memory_limit": value}}
        elif key == "use_tf32":
            settings["precision"] = "tf32" if str(value).lower() in ("1", "true") else "fp32"
        elif key != "device_id":
            warn_unused(f"the option {key!r} of {provider}")
    return settings
