"""A module of flat arguments as an ONNX model. The graph is cached; the weights never are."""

import json
import logging
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib.metadata import version
from importlib.util import find_spec
from io import StringIO
from typing import Any, NamedTuple

import onnx
import torch

from devices.cache import DiskCache
from engine.errors import ConfigError, UnsupportedError
from engine.files.folder import Folder
from engine.files.mapped import MappedFile
from engine.frontends.onnx.editing import set_aside
from engine.frontends.sources import release
from engine.pytorch.tensors import as_array
from engine.runtime.compilation.loader import Opened

_OPSET = 21
_MOST_LINES = 6


class Graph(NamedTuple):
    """`guards` are Python, over the arguments `L["flat"]`. `weights` have no initialiser yet."""

    model: bytes
    guards: list[str]
    weights: list[str]

    def holds(self, inputs: Sequence[Any]) -> bool:
        names = {"L": {"flat": inputs}, "math": math, "torch": torch, "inf": math.inf}
        return all(eval(guard, names) for guard in self.guards)

    def with_weights(self, module: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Opened:
        """It takes the module's weights as they are now, and gives its ports these names."""
        model, folder, state = onnx.ModelProto.FromString(self.model), Folder(None), _state(module)
        arrays = ((name, as_array(state[name].detach().cpu())) for name in self.weights)
        model.graph.initializer.extend(set_aside(arrays, folder))
        for port, name in zip(model.graph.input, inputs, strict=True):
            model.graph.node.insert(0, onnx.helper.make_node("Identity", [name], [port.name]))
            port.name = name
        for port, name in zip(model.graph.output, outputs, strict=True):
            model.graph.node.append(onnx.helper.make_node("Identity", [port.name], [name]))
            port.name = name
        return Opened(MappedFile(model.SerializeToString(), "the exported module"), folder)

    @staticmethod
    def cached(cache: DiskCache, digest: str) -> "Graph | None":
        if (entry := cache.get(_key(digest))) is None:
            return None
        header, _, model = entry.partition(b"\n")
        return Graph(model, *json.loads(header))

    def keep(self, cache: DiskCache, digest: str) -> None:
        header = json.dumps([self.guards, self.weights]).encode()
        cache.put(_key(digest), header + b"\n" + self.model)


def _key(digest: str) -> str:
    if find_spec("onnxscript") is None:
        raise ConfigError("a PyTorch module needs an extra: pip install 'tensor-engine[torch]'")
    return f"export {release()} {torch.__version__} {version('onnxscript')} {digest}"


def export(module: Any, inputs: Sequence[Any], open_axes: Sequence[Collection[int]]) -> Graph:
    """Each input is a tensor, or an integer that stays open."""
    import onnx_ir
    from torch.fx.experimental import _config

    auto = torch.export.Dim.AUTO
    shapes = tuple(
        dict.fromkeys(axes, auto) if isinstance(x, torch.Tensor) else auto
        for x, axes in zip(inputs, open_axes)
    )
    try:
        # Otherwise an example's batch of 1 would be taken for a fixed size.
        with _quietly(), _config.patch(backed_size_oblivious=True), torch.no_grad():
            dynamic = (shapes,) if shapes else None
            program = torch.export.export(module, (*inputs,), dynamic_shapes=dynamic, strict=False)
            guards = [*_bounds(program), *program._guards_code]
            # Its optimiser would fold weights into the graph.
            options = {"optimize": False, "verbose": False, "opset_version": _OPSET}
            model = torch.onnx.export(program, dynamo=True, **options).model
    except Exception as error:  # Its errors share no base class.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        lines = "\n".join(str(cause).strip().partition("\n\n")[0].splitlines()[:_MOST_LINES])
        raise UnsupportedError(
            f"PyTorch cannot export this to ONNX. {type(cause).__name__}: {lines}\n"
            'If Python decides by a tensor\'s values, use torch.compile(backend="tensor_engine").'
        ) from error
    graph, state = model.graph, _state(module)
    weights = [name for name in graph.initializers if name in state]
    for name in weights:
        del graph.initializers[name]
    for node in graph.all_nodes():
        node.metadata_props.clear()  # It has whole stack traces.
        for value in node.outputs:
            value.name = f"/{value.name}"  # Any plain name is then free for a port.
    for number, value in enumerate(graph.inputs):
        value.name = f"input {number}"
    return Graph(onnx_ir.to_proto(model).SerializeToString(), guards, weights)


def _bounds(program: Any) -> Iterator[str]:
    """What the program takes each size to be: a number, or within a range."""
    kinds = [spec.kind.name for spec in program.graph_signature.input_specs]
    nodes = program.graph.find_nodes(op="placeholder")
    values = [node.meta["val"] for node, kind in zip(nodes, kinds) if kind == "USER_INPUT"]
    for number, value in enumerate(values):
        is_tensor = isinstance(value, torch.Tensor)
        for axis, size in enumerate(value.shape if is_tensor else [value]):
            name = f"L['flat'][{number}]" + f".shape[{axis}]" * is_tensor
            if isinstance(size, int) or size.node.expr.is_number:
                yield f"{name} == {int(size)}"
            elif (bounds := program.range_constraints.get(size.node.expr)) is not None:
                yield f"{float(bounds.lower)} <= {name} <= {float(bounds.upper)}"


def _state(module: Any) -> dict[str, Any]:
    kinds = module.named_parameters, module.named_buffers
    return {name: x for named in kinds for name, x in named(remove_duplicate=False)}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own insides, and prints half a graph when it fails."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logger.setLevel(level)
