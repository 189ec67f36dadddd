"""Devices, tensors and the device-neutral description of kernels. Each back end is a folder."""

import sys

from devices.device import Backend, Context, Device, DeviceError, Target, counters
from devices.kernel import expr
from devices.registry import get_device, register_backend, survey
from devices.system.host_memory import HostSource
from devices.tensor import Tensor

# The manual gave this name, and programs import it before `engine`, which has the other old names.
sys.modules["devices.expr"] = expr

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
