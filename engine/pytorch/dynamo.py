"""The back end of `torch.compile`, which is given each graph between two breaks."""

import operator
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from engine.config import Config, resolve
from engine.pytorch.programs import Programs
from engine.pytorch.tensors import on_device_of, refuse_gradients
from engine.pytorch.watching import Watch

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_MOST_NUMBERS = 16


class _Served(NamedTuple):
    """What is kept for one set of weights."""

    watch: Watch
    by_numbers: dict[tuple[Any, ...], Programs]


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> "_Compiled":
    """`options` are the settings of `engine.load`. Every `mode` is the same."""
    config = on_device_of(example_inputs, resolve(**(options or {})))
    return _Compiled(graph, example_inputs, config)


class _Compiled:
    """Weights come as arguments, and several modules of one class may share a graph."""

    def __init__(self, graph: Any, examples: Sequence[Any], config: Config) -> None:
        self._graph, self._config = graph, config
        nodes = graph.graph.find_nodes(op="placeholder")
        self._names = [node.name for node in nodes]
        self._weights = [n for n, x in enumerate(examples) if _is_weight(x)]
        self._numbers = [n for n, node in enumerate(nodes) if _is_fixed_number(node)]
        taken = {*self._weights, *self._numbers}
        traced = {n: node.meta["example_value"] for n, node in enumerate(nodes) if n not in taken}
        axes = {
            n: [axis for axis, size in enumerate(x.shape) if type(size) is not int]
            for n, x in traced.items()
            if torch.is_tensor(x)
        }
        sizes = {str(traced[n].shape[axis]): (n, axis) for n in axes for axis in axes[n]}
        #: The arguments that are a size of a tensor among the others.
        self._sizes = {
            n: sizes[str(x)] for n, x in traced.items() if n not in axes and str(x) in sizes
        }
        self._inputs = [n for n in traced if n not in self._sizes]
        self._open_axes = [axes.get(n, ()) for n in self._inputs]
        self._served: dict[tuple[int, ...], _Served] = {}

    def __call__(self, *arguments: Any) -> Any:
        refuse_gradients(arguments)
        weights = [arguments[n] for n in self._weights]
        numbers = tuple([arguments[n].item() for n in self._numbers])
        served = self._served.get(key := tuple(map(id, weights)))
        if served is None:
            for weight in weights:
                weakref.finalize(weight, self._served.pop, key, None)
        if served is None or served.watch.has_changed(weights):
            served = self._served[key] = _Served(Watch(weights), {})
        if (programs := served.by_numbers.get(numbers)) is None:
            if len(served.by_numbers) >= _MOST_NUMBERS:
                served.by_numbers.clear()
            programs = served.by_numbers[numbers] = self._programs(weights, numbers)
        inputs = [arguments[n] for n in self._inputs]
        export = programs.export_for(inputs)
        return export.rebuilt(inputs, export.model.run(export.feed(inputs)))

    def _programs(self, weights: Sequence[Any], numbers: Sequence[Any]) -> Programs:
        module = torch.nn.Module()
        module.graph = self._graph
        for n, weight in zip(self._weights, weights):
            module.register_buffer(self._names[n], weight.detach())  # The parameter may then die.
        call = partial(self._call, dict(zip(self._numbers, map(np.array, numbers))))
        names = [self._names[n] for n in self._inputs]
        return Programs(module, call, names, self._open_axes, self._config)

    def _call(self, numbers: Mapping[int, Any], module: Any, inputs: Sequence[Any]) -> Any:
        given = {**numbers, **dict(zip(self._inputs, inputs))}
        given |= {n: given[tensor].shape[axis] for n, (tensor, axis) in self._sizes.items()}
        given |= {n: getattr(module, self._names[n]) for n in self._weights}
        return module.graph(*(given[n] for n in sorted(given)))


def _is_fixed_number(node: Any) -> bool:
    """Dynamo passes a float as a tensor. It can stay one in arithmetic, but not as an epsilon."""
    if not node.users or any(user.target != "item" for user in node.users):
        return False
    return not all(
        reader.target in _ARITHMETIC and torch.is_tensor(reader.meta.get("example_value"))
        for user in node.users
        for reader in user.users
    )


def _is_weight(value: Any) -> bool:
    """A parameter, or a buffer, which Dynamo marks."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
