"""PyTorch's tensors as the engine's, and back, with no copy."""

from dataclasses import replace
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the names of the narrow floats.
import numpy as np
import torch

from engine.config import Config
from engine.errors import InputError

_NUMPY_LACKS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8}
_NUMPY_LACKS |= {torch.float8_e5m2: torch.int8}
_NARROW = {np.dtype(str(dtype).removeprefix("torch.")): dtype for dtype in _NUMPY_LACKS}
_NAMED = {theirs: ours for ours, theirs in _NARROW.items()}


def as_array(tensor: Any) -> Any:
    """A view for NumPy; or the tensor itself if it is on a GPU, where the engine adopts it."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if not tensor.is_cpu:
        return tensor
    # Tensor.numpy would forbid its owner ever to resize the storage.
    if tensor.dtype in _NAMED:
        return np.from_dlpack(tensor.view(_NUMPY_LACKS[tensor.dtype])).view(_NAMED[tensor.dtype])
    return np.from_dlpack(tensor)


def as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return torch.from_dlpack(value)
    if value.dtype in _NARROW:
        return torch.from_numpy(value.view(f"i{value.itemsize}")).view(_NARROW[value.dtype])
    return torch.from_numpy(value)


def refuse_gradients(values: Any) -> None:
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values):
        raise InputError(
            "a tensor requires gradients, and Tensor Engine runs inference only; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )


def on_device_of(values: Any, config: Config) -> Config:
    """Tensors on a GPU choose that one, unless the settings name a device."""
    devices = (str(x.device) for x in values if torch.is_tensor(x) and not x.is_cpu)
    return replace(config, device=next(devices, "auto")) if config.device == "auto" else config
