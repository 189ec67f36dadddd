"""Reads ONNX files, and turns their tensors and element types into NumPy's."""

import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from devices.dtypes import Array, DType
from engine.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


def parse_model(data: bytes, label: str) -> onnx.ModelProto:
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{label} is a Git LFS pointer, not the model; fetch it with git lfs pull")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ModelError(f"{label} is not an ONNX model, or is truncated") from None
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError(f"{label} is not an ONNX model, or is truncated: no graph or no opset")
    return model


def dtype_of(code: int) -> DType:
    """The dtype of a `TensorProto.DataType`."""
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def to_array(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    """External data is mapped, not read. `folder` is the model's, or None if it has no file."""
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        data, dtype = _external_bytes(tensor, folder), dtype_of(tensor.data_type)
        if data.size == math.prod(tensor.dims) * dtype.itemsize:
            return np.require(data.view(dtype).reshape(tuple(tensor.dims)), requirements="A")
        packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
        packed.raw_data = data.tobytes()
        return numpy_helper.to_array(packed)
    except (ValueError, TypeError, KeyError, OSError, OverflowError) as error:
        raise ModelError(f"the tensor {tensor.name!r} cannot be read: {error}") from None


def external_path(tensor: onnx.TensorProto, folder: Path | None) -> Path:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    if folder is None:
        raise ValueError(f"its data is in {location!r}, so load the model by its path")
    # Links are not resolved: hub caches keep every file of a model as a link to elsewhere.
    if not location or Path(location).is_absolute() or ".." in Path(location).parts:
        raise ValueError(f"its data file {location!r} is outside the model's folder")
    if not (folder / location).is_file():
        raise ValueError(f"its data file {location!r} is missing")
    return folder / location


def _external_bytes(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    path = external_path(tensor, folder)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset, available = int(entries.get("offset", 0)), path.stat().st_size
    length = int(entries.get("length", available - offset))
    if min(offset, length) < 0 or offset + length > available:
        raise ValueError(f"its data file {path.name!r} is truncated")
    if not length:
        return np.zeros(0, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, "r", offset, (length,)))
