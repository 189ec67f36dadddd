"""Which outputs a stream feeds back to which inputs, and the shapes that they start with."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from devices.kernel.dtypes import DType
from devices.kernel.symbolic import Dim, symbols_of
from engine.errors import ConfigError, InputError
from engine.graph.inputs import unknown_name
from engine.graph.ports import Port, Signature
from engine.graph.types import TensorType, Type

#: How exporters name a decoder's cache, as output and input.
_USUAL = {"present.*": "past_key_values.*", "present_*": "past_*"}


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


def pair(signature: Signature, carry: Mapping[str, str] | None) -> dict[str, str]:
    """The input of each carried output, with every `*` filled in."""
    inputs = {port.name: port for port in signature.inputs}
    if carry is None:
        found = {o: i for usual in _USUAL.items() for o, i in _matches(signature, *usual)}
        pairs = {output: name for output, name in found.items() if name in inputs}
        if not pairs:
            raise ConfigError(
                "no output present.* goes with an input past_key_values.*; "
                "say what is carried, with carry={output: input}"
            )
    elif isinstance(carry, Mapping) and all(isinstance(s, str) for p in carry.items() for s in p):
        pairs = {}
        for output, name in carry.items():
            if output.count("*") != name.count("*"):
                raise ConfigError(f"carry: {output!r} and {name!r} differ in their count of *")
            if not (matches := _matches(signature, output, name)):
                raise ConfigError(f"carry: {unknown_name('output', output, signature.outputs)}")
            pairs |= matches
    else:
        raise ConfigError(f"carry: expected a dict from output to input names, not {carry!r}")
    if not pairs:
        raise ConfigError("carry: it names nothing to carry")
    outputs, seen = {port.name: port for port in signature.outputs}, set()
    for output, name in pairs.items():
        if name not in inputs:
            raise ConfigError(f"carry: {unknown_name('input', name, signature.inputs)}")
        if name in seen:
            raise ConfigError(f"carry: two outputs go to the input {name!r}")
        seen.add(name)
        given, taken = outputs[output], inputs[name]
        if not taken.type.startswith("tensor(") or taken.dtype is None:
            raise ConfigError(f"carry: {name!r} is {taken}, and only tensors can be carried")
        if given.dtype is not None and given.type != taken.type:
            raise ConfigError(f"carry: {output!r} is {given}, and {name!r} takes {taken}")
    return pairs


def _matches(signature: Signature, output: str, name: str) -> list[tuple[str, str]]:
    pattern = re.compile("(.*)".join(map(re.escape, output.split("*"))), re.DOTALL)
    return [
        (match[0], "".join(a + b for a, b in zip(name.split("*"), (*match.groups(), ""))))
        for port in signature.outputs
        if (match := pattern.fullmatch(port.name))
    ]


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
