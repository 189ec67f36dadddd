"""The shapes that a stream's carried tensors start with, and which of their axes grow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from devices.kernel.dtypes import DType
from devices.kernel.symbolic import Dim, symbols_of
from engine.errors import InputError
from engine.graph.ports import Port, Signature
from engine.graph.types import TensorType, Type


@dataclass(frozen=True)
class Carried:
    """A tensor that leaves one step as `output` and enters the next as `input`.

    Each of `start` is a size, or the fed input and the axis that give it. `growing` is the axis
    that starts empty, and `batch` the axis of samples.
    """

    output: str
    input: str
    dtype: DType
    start: tuple[int | tuple[str, int], ...] | None
    growing: int | None
    batch: int | None

    def first_shape(self, feed: Mapping[str, Any]) -> tuple[int, ...]:
        if self.start is None:
            remedy = "give its first value with stream.reset(state)"
            raise InputError(f"the shape of the carried {self.input!r} is not declared; {remedy}")
        return tuple(s if isinstance(s, int) else feed[s[0]].shape[s[1]] for s in self.start)


def describe(
    signature: Signature,
    pairs: Mapping[str, str],
    params: Mapping[str, Type],
    results: Mapping[str, Type],
) -> tuple[Carried, ...]:
    """`params` and `results` have the types that tracing found, if it could be done."""
    inputs = {port.name: port for port in signature.inputs}
    outputs = {port.name: port for port in signature.outputs}
    fed = [p for p in signature.inputs if p.name not in pairs.values() and _is_tensor(p)]
    known: dict[Any, tuple[str, int]] = {}
    for port in fed:
        for sizes in (port.shape or (), _sizes(params.get(port.name), len(port.shape or ()))):
            for axis, size in enumerate(sizes):
                if size is not None and not isinstance(size, int):
                    known.setdefault(size, (port.name, axis))
    samples = next(((port.name, 0) for port in fed if port.shape), 1)

    def carried(output: Port, port: Port) -> Carried:
        assert port.dtype is not None
        if port.shape is None:
            return Carried(output.name, port.name, port.dtype, None, None, None)
        rank = len(port.shape)
        before, after = _sizes(params.get(port.name), rank), _sizes(results.get(output.name), rank)
        promised = output.shape if output.shape and len(output.shape) == rank else [None] * rank
        start: list[int | tuple[str, int]] = []
        growing = None
        for axis, (size, old, new, name) in enumerate(zip(port.shape, before, after, promised)):
            if isinstance(size, int):
                start.append(size)
            elif size in known:
                start.append(known[size])
            elif old is not None and new is not None and new != old and old in symbols_of(new):
                start.append(0)
                growing = axis
            elif new in known and known[new][1] > 0 and name != size and new != old:
                start.append(0)  # A guard has put the mask's length in place of old plus new.
                growing = axis
            elif isinstance(new, int) or new in known:
                start.append(new if isinstance(new, int) else known[new])
            elif size is not None and name != size and (new is None or new != old):
                start.append(0)
                growing = axis
            else:
                start.append(samples)
        batch = start.index(samples) if samples != 1 and samples in start else None
        return Carried(output.name, port.name, port.dtype, tuple(start), growing, batch)

    return tuple(carried(outputs[output], inputs[name]) for output, name in pairs.items())


def _is_tensor(port: Port) -> bool:
    return port.type.startswith("tensor(")


def _sizes(found: Type | None, rank: int) -> Sequence[Dim | None]:
    is_usable = isinstance(found, TensorType) and len(found.shape) == rank
    return found.shape if is_usable and isinstance(found, TensorType) else [None] * rank
