"""Placement: chooses a device for each node and each parameter."""

from collections.abc import Mapping
from dataclasses import dataclass

from devices.dtypes import on_host_only
from engine.config import Config
from engine.ir.graph import Module
from engine.ir.types import TensorType

HOST = "cpu"


@dataclass(frozen=True)
class Placement:
    """The virtual devices, of which the first is the default, and each function's parameters'."""

    devices: tuple[str, ...]
    host: int
    params: Mapping[str, tuple[int, ...]]


def place(module: Module, config: Config) -> tuple[Module, Placement]:
    devices = tuple(dict.fromkeys([config.device, HOST]))
    host = devices.index(HOST)
    params = {
        function.name: tuple(
            0 if isinstance(p.type, TensorType) and not on_host_only(p.dtype) else host
            for p in function.body.params
        )
        for function in module.functions
    }
    return module, Placement(devices, host, params)
