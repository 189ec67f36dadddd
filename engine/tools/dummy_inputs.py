"""Dummy inputs that a model is likely to accept, from the names and types that it declares."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from devices.kernel.dtypes import BOOL, F32, STRING, Array, DType, is_float
from engine.errors import ConfigError, InputError
from engine.graph.carrying import pair
from engine.graph.inputs import unknown_name
from engine.graph.ports import Port, Signature
from engine.runtime.compilation.executable import Executable
from engine.runtime.execution.binding import types_of
from engine.runtime.streams.initial_state import describe

Shape = tuple[int, ...]

_LENGTH, _SIDE, _CHANNELS, _SAMPLES = 16, 224, 3, 16000
_SOUND = re.compile("sample|audio|wav|input_values")
_MOST_ELEMENTS = 1 << 31
_WORDS = np.array(["alpha", "beta", "gamma"], STRING)


def required_sizes(executable: Executable, signature: Signature) -> dict[tuple[str, int], int]:
    """By input and axis, the sizes that a decoder's cache leaves open and its graph does not."""
    try:
        pairs = pair(signature, None)
    except ConfigError:
        return {}
    shapes = {port.name: port.shape or () for port in signature.inputs}
    if all(sum(type(size) is not int for size in shapes[name]) <= 2 for name in pairs.values()):
        return {}  # They are the batch and the length.
    if (code := executable.code) is None:
        return {}
    params, results = types_of(code)
    return {
        (carried.input, axis): size
        for carried in describe(signature, pairs, params["main"], dict(results["main"]))
        for axis, size in enumerate(carried.start or ())
        if isinstance(size, int) and axis != carried.growing
    }


def dummy_inputs(
    ports: Sequence[Port],
    rules: Sequence[str],
    given: Mapping[str, Any],
    required: Mapping[tuple[str, int], int] | None = None,
) -> dict[str, Any]:
    """Values for the inputs that are not `given`. A rule is INPUT=1x128, or SIZE=128."""
    shapes, sizes = _parse(rules, ports)
    if both := shapes.keys() & given.keys():
        raise InputError(f"the input {min(both)!r} has both a file and a --shape")
    fixed = shapes | {name: x.shape for name, x in given.items() if isinstance(x, np.ndarray)}
    for port in ports:
        for dim, size in zip(port.shape or (), fixed.get(port.name, ())):
            if isinstance(dim, str):
                sizes.setdefault(dim, size)
    random = np.random.default_rng(0)
    feed = {}
    for port in ports:
        if port.name in given or (port.type.startswith("optional(") and port.name not in shapes):
            continue
        shape = shapes.get(port.name)
        if shape is None:
            if required and port.shape is not None:
                known = ((required.get((port.name, n), s)) for n, s in enumerate(port.shape))
                port = replace(port, shape=tuple(known))
            shape = _shape_for(port, sizes, list(fixed.values()))
        feed[port.name] = _value(port, shape, random)
    return feed


def _parse(rules: Sequence[str], ports: Sequence[Port]) -> tuple[dict[str, Shape], dict[str, int]]:
    dims = {size: None for port in ports for size in port.shape or () if isinstance(size, str)}
    shapes, sizes = {}, {}
    for rule in rules:
        name, equals, text = rule.rpartition("=")
        words = [word for word in re.split(r"[xX×,\s]+", text.strip("[]() ")) if word]
        if not equals or not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
            raise InputError(f"--shape {rule!r}: write NAME=1x128")
        name = name.strip()
        if any(port.name == name for port in ports):
            shapes[name] = tuple(map(int, words))
        elif name not in dims:
            known = [*ports, *(Port(dim, "size") for dim in dims)]
            raise InputError(f"--shape: {unknown_name('name', name, known)}")
        elif len(words) != 1:
            raise InputError(f"--shape {rule!r}: {name!r} is one size, so give one number")
        else:
            sizes[name] = int(words[0])
    return shapes, sizes


def _shape_for(port: Port, sizes: dict[str, int], others: Sequence[Shape]) -> Shape:
    """A named size keeps the first value that it gets, which goes into `sizes`."""
    declared = (None,) if port.shape is None else port.shape
    shape = []
    for axis, dim in enumerate(declared):
        if isinstance(dim, int):
            shape.append(dim)
        elif dim is None:
            shape.append(_free_size(port, axis, "", others))
        else:
            terms = [term.strip() for term in dim.split("+")]
            for term in terms if dim not in sizes else ():
                size = int(term) if term.isdecimal() else _free_size(port, axis, term, others)
                sizes.setdefault(term, size)
            shape.append(sizes[dim] if dim in sizes else sum(sizes[term] for term in terms))
    return tuple(shape)


def _free_size(port: Port, axis: int, dim: str, others: Sequence[Shape]) -> int:
    rank, dim = len(port.shape or (None,)), dim.lower()
    # A decoder's cache starts empty, so that its mask is as long as its tokens.
    if "past" in dim or (axis > 0 and port.name.startswith("past")):
        return 0
    if alike := [shape for shape in others if len(shape) == rank or (shape and axis == 0)]:
        return alike[0][axis]
    if "channel" in dim or (rank == 4 and axis == 1 and not dim):
        return _CHANNELS
    if axis == 0 or "batch" in dim:
        return 1
    if rank == 2 and _SOUND.search(f"{port.name.lower()} {dim}"):
        return _SAMPLES
    return _SIDE if rank == 4 and axis > 1 else _LENGTH


def _value(port: Port, shape: Shape, random: np.random.Generator) -> Any:
    if "map(" in port.type or port.type == "any" or port.dtype is None:
        raise InputError(f"cannot make up the input {port.name!r} ({port}); give it with --inputs")
    if math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        limit = f"a made-up input has at most {_MOST_ELEMENTS:,} elements"
        raise InputError(f"input {port.name!r}: {list(shape)} is too large; {limit}")
    array = np.asarray(_elements(port.name.lower(), port.dtype, shape, random), port.dtype)
    return [array] if "seq(" in port.type else array


def _elements(name: str, dtype: DType, shape: Shape, random: np.random.Generator) -> Array:
    """Floats suit roots and logarithms. An integer is 1 unless its name says more, since that is
    an index into nearly any table, and a divisor, a size and a trip count too."""
    if dtype == STRING:
        return random.choice(_WORDS, shape)
    if "mask" in name or dtype == BOOL:
        return np.full(shape, "use_cache" not in name)
    if is_float(dtype) or dtype.kind == "c":
        return 1 - random.random(shape, F32)
    if "type" in name or "segment" in name:
        return np.zeros(shape, dtype)
    if "position" in name and shape:
        return np.zeros(shape, dtype) + np.arange(shape[-1])
    if dtype.itemsize == 1 and dtype.kind in "iu":
        return random.integers(1, 128, shape)
    return random.integers(0, 2, shape) if "ids" in name else np.ones(shape, dtype)
