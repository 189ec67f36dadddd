"""Checks a caller's values against ports, and turns them into arguments."""

import difflib
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy import ndarray

from devices.kernel.dtypes import STRING, Array, is_float
from devices.registry import adopt
from devices.tensor import AnyTensor, Tensor
from engine.errors import InputError
from engine.graph.ports import Port, Signature, grouped
from engine.graph.types import dtype_text


def prepare(signature: Signature, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a call's inputs, and returns them as the VM takes them."""
    if not isinstance(feed, Mapping):
        raise InputError(f"inputs are given as a dict by name, not as a {type(feed).__name__}")
    ports = [*signature.inputs, *(port for port in signature.overridable if port.name in feed)]
    names = {port.name for port in ports}
    for name in feed:
        if name not in names:
            raise InputError(unknown_name("input", name, signature.inputs))
    missing = [p for p in ports if p.name not in feed and not p.type.startswith("optional(")]
    if missing:
        groups = grouped((port.name, str(port)) for port in missing)
        listed = ", ".join(f"{name!r} ({kind})" for name, kind in groups)
        raise InputError(f"missing input{'s' if len(missing) > 1 else ''}: {listed}")
    return {port.name: convert(port, feed.get(port.name)) for port in ports}


def is_plain(port: Port) -> bool:
    """Whether the VM's own check of an array for this port is enough."""
    return port.type.startswith("tensor(") and port.dtype != STRING


def ready(feed: Any, names: Sequence[str]) -> list[Any] | None:
    """The inputs in order, if they are just these, and are dense arrays. This checks no more."""
    if type(feed) is not dict or len(feed) != len(names):
        return None
    arguments = []
    for name in names:
        value = feed.get(name)
        if type(value) is not ndarray or not value.flags.carray:
            return None
        arguments.append(value)
    return arguments


def merged(feed: Any, keywords: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The inputs of a call that gives some in a dict. `names` are those that it takes."""
    if type(feed) is not dict and not isinstance(feed, Mapping):
        raise InputError(f"give inputs by name, as keywords or in a dict: {name_list(names)}")
    return {**feed, **keywords}


def unknown_name(role: str, name: object, ports: Sequence[Port]) -> str:
    """The text of the error for a name that none of the ports has."""
    names = [port.name for port in ports]
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"unknown {role} {name!r}; did you mean {close[0]!r}?"
    return f"unknown {role} {name!r}; the {role}s are: {name_list(names) or 'none'}"


def name_list(names: Sequence[str]) -> str:
    return ", ".join(repr(name) for name, _ in grouped((name, "") for name in names))


def convert(port: Port, value: Any) -> Any:
    """One input as the VM takes it. Anything that needs no change is returned as it is."""
    kind = port.type
    if kind.startswith("optional("):
        if value is None:
            return None
        kind = kind.removeprefix("optional(")
    if kind.startswith("tensor("):
        tensor = _tensor(port, value)
        _check_shape(port, tensor)
        return tensor
    if kind.startswith("seq("):
        if not isinstance(value, list | tuple):
            raise _mismatch(port, type(value).__name__)
        return [_tensor(port, item) if kind.startswith("seq(tensor(") else item for item in value]
    if kind.startswith("map("):
        if not isinstance(value, Mapping):
            raise _mismatch(port, type(value).__name__)
        return dict(value)
    return _dense(value) if isinstance(value, np.ndarray) else value


def _tensor(port: Port, value: Any) -> AnyTensor:
    tensor: AnyTensor | None
    if isinstance(value, np.ndarray | np.generic):
        tensor = np.asarray(value)
    elif isinstance(value, list | tuple | int | float | str | bytes):
        tensor = _from_python(port, value)
    elif value is None or isinstance(value, Tensor):
        tensor = value
    else:
        tensor = _from_library(port, value)
    if tensor is None:
        raise _mismatch(port, "None" if value is None else type(value).__name__)
    if isinstance(tensor, np.ndarray):
        is_text = port.dtype == STRING and (tensor.dtype.kind in "OUST" or not tensor.size)
        tensor = _strings(port, tensor) if is_text else _dense(tensor)
    if port.dtype is not None and tensor.dtype != port.dtype:
        raise _mismatch(port, f"{tensor.dtype}{list(tensor.shape)}", "the dtype differs")
    return tensor


def _from_library(port: Port, value: Any) -> AnyTensor | None:
    try:
        if (tensor := adopt(value, may_copy=True)) is not None:
            return tensor
        if hasattr(value, "__array__"):
            return np.asarray(value)
        return np.from_dlpack(value) if hasattr(value, "__dlpack__") else None
    except (TypeError, ValueError, AttributeError, RuntimeError, BufferError) as error:
        raise _mismatch(port, type(value).__name__, str(error)) from error


def _from_python(port: Port, value: Any) -> Array:
    """Python's numbers have no dtype, so they take the port's, unless an integer would change."""
    try:
        array = np.asarray(value, STRING if port.dtype == STRING else None)
    except ValueError:
        raise _mismatch(port, "lists of unequal lengths") from None
    if port.dtype is None or port.dtype == STRING:
        return array
    if array.dtype.kind not in "biufc":
        items = np.asarray(value, object).flat
        for item in (item for item in items if not isinstance(item, Number | np.bool_)):
            raise _mismatch(port, f"{item!r:.40}, which is not a number")
        raise _mismatch(port, f"numbers that do not fit in {port.dtype}")
    if array.dtype.kind == "c" and port.dtype.kind != "c":
        raise _mismatch(port, "complex numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(port.dtype)
    if not is_float(port.dtype) and port.dtype.kind != "c" and not np.array_equal(cast, array):
        raise _mismatch(port, f"numbers that do not fit in {port.dtype}")
    return cast


def _dense(array: Array) -> Array:
    flags, dtype = array.flags, array.dtype
    if flags.c_contiguous and flags.aligned and dtype.isnative:
        return array
    return np.array(array, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")


def _strings(port: Port, array: Array) -> Array:
    texts = np.empty(array.size, STRING)
    for position, item in enumerate(array.flat):
        if not isinstance(item, str | bytes):
            raise _mismatch(port, f"an element of type {type(item).__name__}")
        try:
            texts[position] = item.decode() if isinstance(item, bytes) else str(item)
        except UnicodeDecodeError:
            raise _mismatch(port, "bytes that are not UTF-8") from None
    return texts.reshape(array.shape)


def _check_shape(port: Port, tensor: AnyTensor) -> None:
    if port.shape is None:
        return
    cause = ""
    if len(tensor.shape) != len(port.shape):
        cause = f"the rank must be {len(port.shape)}"
    for axis, (declared, size) in enumerate(zip(port.shape, tensor.shape)):
        if not cause and isinstance(declared, int) and declared != size:
            cause = f"axis {axis} must have size {declared}"
    if cause:
        raise _mismatch(port, f"{dtype_text(tensor.dtype)}{list(tensor.shape)}", cause)


def _mismatch(port: Port, got: str, cause: str = "") -> InputError:
    text = f"input {port.name!r}: expected {port}, got {got}"
    return InputError(f"{text}: {cause}" if cause else text)
