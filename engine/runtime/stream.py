"""Streams: a model that is called step by step, with some outputs carried to the next inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from devices.device import Poll
from devices.kernel.dtypes import Array
from engine.errors import InputError
from engine.graph.inputs import prepare
from engine.runtime.carried import Carried, describe, pair

if TYPE_CHECKING:
    from engine.runtime.model import Model


class Stream:
    """Make one with `model.stream()`. It is for one thread at a time; a model may have many.

    State starts as zeros, and is empty along an axis that grows. Its other free sizes come from
    the first step's inputs. `last` gives, for some outputs, an axis along which only the last
    position is wanted, and that axis then has size 1: `last={"logits": 1}`.
    """

    def __init__(
        self, model: Model, carry: Mapping[str, str] | None, last: Mapping[str, int] | None
    ) -> None:
        signature = model.signature()
        pairs = pair(signature, carry)
        code = model.executable.code
        mains = [f for f in code.functions if f.name == "main"] if code else []
        params = {n: t for f in mains for n, t in zip(f.param_names, f.param_types)}
        results = {n: t for f in mains for n, t in zip(f.result_names, f.result_types)}
        self._model, self._last = model, dict(last or {})
        self._carried = describe(signature, pairs, params, results)
        #: The ports that a step takes and gives: the model's, less those that are carried.
        self.inputs = tuple(p for p in signature.inputs if p.name not in pairs.values())
        self.outputs = tuple(p for p in signature.outputs if p.name not in pairs)
        self._state: dict[str, Array] = {}

    def __call__(self, feed: Mapping[str, Any] | None = None, /, **inputs: Any) -> dict[str, Any]:
        """Takes a step, as a model is called. If it fails, the stream is as it was."""
        is_input = any(port.name == "timeout" for port in self.inputs)
        timeout = None if is_input else inputs.pop("timeout", None)
        results = self.run({**(feed or {}), **inputs}, timeout)
        return {port.name: result for port, result in zip(self.outputs, results)}

    def run(
        self, feed: Mapping[str, Any], timeout: float | None = None, *, poll: Poll | None = None
    ) -> list[Any]:
        """Takes a step, and returns `outputs` in order. See `Model.invoke` for `poll`."""
        feed = prepare(replace(self._model.signature(), inputs=self.inputs), feed)
        for c in self._carried:
            held = self._state.get(c.input)
            feed[c.input] = np.zeros(c.first_shape(feed), c.dtype) if held is None else held
        values = self._model.run(feed, timeout, poll=poll, to_host=True)
        results = {port.name: value for port, value in zip(self._model.outputs, values)}
        self._state = {c.input: results[c.output] for c in self._carried}
        results |= {name: results[name].take([-1], axis) for name, axis in self._last.items()}
        return [results[port.name] for port in self.outputs]

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the carried tensors in host memory, by input name; empty before any step."""
        return {name: array.copy() for name, array in self._state.items()}

    @property
    def length(self) -> int:
        """The positions that the growing tensors hold."""
        held = [(c.growing, self._state[c.input]) for c in self._held()]
        return max((array.shape[axis] for axis, array in held if axis is not None), default=0)

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Starts again, from a copy of `state` for the inputs that it names."""
        names = {c.input for c in self._carried} & set(state or ())
        ports = tuple(port for port in self._model.inputs if port.name in names)
        given = prepare(replace(self._model.signature(), inputs=ports), state or {})
        self._state = {name: np.array(array) for name, array in given.items()}

    def copy(self) -> Stream:
        """A stream that goes on from here by itself."""
        return copy(self)

    def rewind(self, length: int) -> None:
        """Keeps the first `length` positions. All of the state must be of the growing kind."""
        if not 0 <= length <= self.length:
            raise InputError(f"cannot rewind to {length}: the length is {self.length}")
        for c in self._carried:
            if c.growing is None:
                raise InputError(f"cannot rewind: {c.input!r} does not keep its history")
        self._state = {
            c.input: self._state[c.input].take(range(length), c.growing) for c in self._held()
        }

    def select(self, samples: Sequence[int]) -> None:
        """Keeps these samples of the batch, in this order. One may be named twice.

        A sample that keeps its place is not copied, so to drop one, move the last into its place.
        """
        self._state = {c.input: self._state[c.input].take(samples, c.batch) for c in self._held()}

    def put(self, sample: int, other: Stream) -> None:
        """Replaces a sample by a copy of the only one of `other`, a stream of the same model.

        A `sample` one past the last adds to the batch; a stream with no state has no samples. The
        length becomes the greater of the two, and the shorter side gets zeros at its end.
        """
        state, length = {}, max(self.length, other.length)
        for c in self._carried:
            new = _padded(c, other._state[c.input], length)
            old = _padded(c, self._state.get(c.input, new), length)
            before, _, after = np.split(old, [sample, sample + 1], c.batch or 0)
            state[c.input] = np.concatenate([before, new, after], c.batch)
        self._state = state

    def _held(self) -> list[Carried]:
        return [c for c in self._carried if c.input in self._state]


def _padded(carried: Carried, array: Array, length: int) -> Array:
    sizes = enumerate(array.shape)
    return np.pad(array, [(0, (length - n) * (axis == carried.growing)) for axis, n in sizes])
