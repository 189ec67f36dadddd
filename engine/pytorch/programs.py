"""The models that serve one module: one for each range of sizes that PyTorch traced it for."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from devices.cache import DiskCache
from devices.device import Progress
from devices.system.locks import COMPILE_LOCK
from engine.config import Config
from engine.errors import EngineError, InputError, UnsupportedError
from engine.pytorch.exporting import Graph, export
from engine.pytorch.rehearsal import Rehearsal
from engine.pytorch.tensors import as_array, as_tensor
from engine.runtime.compilation.loader import open_executable
from engine.runtime.model import Model

#: Exports of one module that are kept, and sets of sizes that are remembered to suit one.
_MOST_EXPORTS, _MOST_SIZES = 16, 1024
_USUAL_EXPORTS = 4
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}

#: Calls a module with flat inputs.
Call = Callable[[Any, Sequence[Any]], Any]


@dataclass(frozen=True)
class Export:
    graph: Graph
    model: Model
    structure: Any
    #: For each leaf of the result, what makes it from the next output; or else the leaf itself.
    leaves: list[Any]
    #: The inputs that the module writes to. Their new values are the model's last outputs.
    written: list[int]

    def feed(self, inputs: Sequence[Any]) -> dict[str, Any]:
        arrays = [np.array(x) if type(x) is int else as_array(x) for x in inputs]
        return dict(zip(self.model._names, arrays))

    def rebuilt(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Returns what the module would have, and does to the inputs what it would have."""
        given = iter(outputs)
        leaves = [leaf(next(given)) if callable(leaf) else leaf for leaf in self.leaves]
        for position, value in zip(self.written, given):
            inputs[position].copy_(as_tensor(value))
        return tree_unflatten(leaves, self.structure)


class Programs:
    """Each input is an integer, or a tensor whose sizes may change along its `open_axes`."""

    def __init__(
        self,
        module: Any,
        call: Call,
        names: Sequence[str],
        open_axes: Sequence[Collection[int]],
        config: Config,
        progress: Progress | None = None,
    ) -> None:
        self._whole, self._names, self._open_axes = _Whole(module, call), names, open_axes
        self._config, self._progress = config, progress
        self._exports: list[Export] = []
        self._by_sizes: dict[tuple[Any, ...], Export] = {}

    def export_for(self, inputs: Sequence[Any]) -> Export:
        """The inputs have the dtypes and the ranks of the first ones."""
        sizes = tuple([x if type(x) is int else x.shape for x in inputs])
        if (found := self._by_sizes.get(sizes)) is not None:
            return found
        with COMPILE_LOCK:
            found = next((each for each in self._exports if each.graph.holds(inputs)), None)
            if found is None or len(self._by_sizes) >= _MOST_SIZES:
                self._by_sizes = {}
            if found is None:
                with torch.inference_mode(False):
                    found = self._export(inputs)
                if len(self._exports) == _USUAL_EXPORTS:
                    warnings.warn(
                        "PyTorch exports this module again and again, as its Python depends on "
                        f"sizes (len(x) does; x.shape[0] need not). The sizes are now {sizes}",
                        stacklevel=2,
                    )
                self._exports = [found, *self._exports[: _MOST_EXPORTS - 1]]
            self._by_sizes[sizes] = found
        return found

    def _export(self, inputs: Sequence[Any]) -> Export:
        rehearsal = self._rehearse(inputs)
        paths, structure = list(named_leaves(rehearsal.result)), tree_flatten(rehearsal.result)[1]
        leaves = [_maker(path, leaf) for path, leaf in paths]
        written = sorted(rehearsal.written)
        dtypes = {n: _NUMBERS.get(type(x)) for n, (_, x) in enumerate(paths) if callable(leaves[n])}
        flat = _Flat(self._whole, dtypes, written)
        cache = DiskCache(self._config.cache_dir, self._config.cache_limit)
        axes = list(map(sorted, self._open_axes))
        graph = Graph.cached(cache, f"{rehearsal.digest} {axes}")
        if graph is None or not graph.holds(inputs):
            graph = export(flat, _copies(inputs), self._open_axes)
            # Libraries do some things only once in a process, so a later rehearsal may differ.
            for digest in {rehearsal.digest, self._rehearse(inputs).digest}:
                graph.keep(cache, f"{digest} {axes}")
        outputs = [_output_name(paths[n][0]) for n in dtypes] + [self._names[n] for n in written]
        files = graph.with_weights(flat, self._names, _apart(outputs, self._names))
        model = Model(open_executable(files, self._config, None, None, self._progress, {}))
        return Export(graph, model, structure, leaves, written)

    def _rehearse(self, inputs: Sequence[Any]) -> Rehearsal:
        try:
            return Rehearsal(self._whole, _copies(inputs))
        except EngineError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"the module fails on these inputs in PyTorch: {cause}") from error


class _Whole(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, call: Call) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *flat: Any) -> Any:
        return self.call(self.module, flat)


class _Flat(_Whole):
    """As the exporter needs it: it gives a list of tensors, and writes to no input."""

    def __init__(self, whole: _Whole, dtypes: dict[int, Any], written: list[int]) -> None:
        """`dtypes` has the leaves that are wanted, with a dtype for those that are numbers."""
        super().__init__(whole.module, whole.call)
        self._dtypes, self._written = dtypes, written

    def forward(self, *flat: Any) -> Any:
        inputs = [x.clone() if n in self._written else x for n, x in enumerate(flat)]
        leaves = tree_leaves(super().forward(*inputs))
        return [
            leaves[n] if dtype is None else torch.scalar_tensor(leaves[n], dtype=dtype)
            for n, dtype in self._dtypes.items()
        ] + [inputs[n] for n in self._written]


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """PyTorch's own paths fail on classes that were registered without keys, as many are."""
    children, structure = tree_flatten(tree, lambda node: node is not tree)
    if structure.is_leaf():
        yield name, tree
        return
    keys = list(tree if isinstance(tree, Mapping) else getattr(tree, "_fields", ()))
    for n, child in enumerate(children):
        key = keys[n] if len(keys) == len(children) else n
        yield from named_leaves(child, f"{name}.{key}" if name else str(key))


def _output_name(name: str) -> str:
    return name if name and not name[0].isdigit() else f"output.{name}".rstrip(".")


def _apart(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    used = list(taken)
    for name in names:
        while name in used:
            name += "_out"
        used.append(name)
    return used[len(taken) :]


def _maker(path: str, leaf: Any) -> Any:
    if torch.is_tensor(leaf):
        return as_tensor
    if type(leaf) in _NUMBERS:
        return lambda value: as_tensor(value).item()
    if isinstance(leaf, str | None):
        return leaf
    raise UnsupportedError(
        f"the module returns a {type(leaf).__name__} as {_output_name(path)!r}, which cannot be "
        "exported; it must return tensors and numbers, in tuples, lists or dicts"
    )


def _copies(inputs: Sequence[Any]) -> list[Any]:
    """A module may write to its inputs, and one tensor may be given for two of them."""
    dense = torch.contiguous_format
    return [x if type(x) is int else x.detach().clone(memory_format=dense) for x in inputs]
