"""Finds back ends and their devices by name."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from devices.device import Backend, Device, DeviceError
from devices.tensor import AnyTensor

#: The folders here that are not back ends.
_SHARED = ("kernel", "system")
_backends: dict[str, Backend] = {}


def register_backend(backend: Backend) -> None:
    _backends[backend.kind] = backend


@cache
def _kinds_built_in() -> list[str]:
    folders = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [folder.name for folder in folders if folder.ispkg and folder.name not in _SHARED]


def get_backend(kind: str) -> Backend:
    if kind not in _backends:
        if kind not in _kinds_built_in():
            known = ", ".join(sorted({*_kinds_built_in(), *_backends}))
            raise DeviceError(f"unknown device {kind!r}; the kinds are auto, {known}")
        register_backend(importlib.import_module(f"devices.{kind}").BACKEND)
    return _backends[kind]


def backends() -> list[Backend]:
    """Every back end, the preferred one first."""
    found = [get_backend(kind) for kind in sorted({*_kinds_built_in(), *_backends})]
    return sorted(found, key=lambda backend: -backend.priority)


def survey() -> tuple[list[Device], dict[str, str]]:
    """The devices that can be used, the preferred one first, and why each other kind cannot."""
    usable: list[Device] = []
    reasons = {}
    for backend in backends():
        try:
            usable += backend.devices()
        except DeviceError as error:
            reasons[backend.kind] = str(error)
    return usable, reasons


def get_device(name: str) -> Device:
    """The device called "cpu", "cuda:1" and so on; "auto" is the preferred one."""
    if name == "auto":
        return survey()[0][0]
    kind = name.partition(":")[0]
    present = get_backend(kind).devices()
    for device in present:
        if name in (device.name, kind):
            return device
    names = ", ".join(device.name for device in present)
    raise DeviceError(f"there is no device {name!r}; this machine has {names}")


def adopt(array: object, may_copy: bool = False) -> AnyTensor | None:
    """Another library's array as a tensor, if it lies on a device that we know. See `Backend`."""
    for backend in backends():
        if (tensor := backend.adopt(array, may_copy)) is not None:
            return tensor
    return None
