"""Devices, tensors and the device-neutral description of kernels. Each back end is a folder."""

from devices.device import Backend, Context, Device, DeviceError, Target, counters
from devices.registry import get_device, register_backend, survey
from devices.system.host_memory import HostSource
from devices.tensor import Tensor

__all__ = [
    "Backend",
    "Context",
    "Device",
    "DeviceError",
    "HostSource",
    "Target",
    "Tensor",
    "counters",
    "get_device",
    "register_backend",
    "survey",
]
