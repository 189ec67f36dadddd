"""Traces a family's model over a checkpoint's tensors."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from devices.kernel.dtypes import Array
from devices.system.mappings import drop_pages
from engine import ir, nn
from engine.errors import ModelError, UnsupportedError
from engine.families import Family, read_family
from engine.files.documents import Document
from engine.frontends.sources import ModuleSource
from engine.graph.guards import Samples
from engine.graph.nodes import Function, Module
from engine.graph.ports import CONTEXT_LENGTH, ROPE_SWITCH
from engine.ir.tracer import Tracer
from engine.storage.saved import Portable

_PREFIX = "model."
_COMPARED_AT_ONCE = 1 << 22


def family_of(config: Document) -> Family:
    if config.get("quantization_config", dict):
        method = config.section("quantization_config").get("quant_method", str)
        remedy = 'load the float checkpoint with weights="int4"'
        raise UnsupportedError(f"quantization_config: {method!r} is not implemented; {remedy}")
    return read_family(config)


def trace_decoder(family: Family, tensors: nn.Tensors) -> tuple[Module, dict[str, str]]:
    """The graph, which suits every size, and its properties."""
    with Tracer(Samples(general=True)).scope() as scope:
        step = nn.Step()
        results = {"logits": family.logits(step, nn.Weights(tensors))} | step.presents
    body = scope.close(list(results.values()))
    lengths = {
        CONTEXT_LENGTH: [rope.context_length for rope in step.angles],
        ROPE_SWITCH: [rope.switch for rope in step.angles if rope.stretch],
    }
    properties = {key: str(min(each)) for key, each in lengths.items() if each}
    return Module((Function("main", body, tuple(results)),)), properties


class TracedCheckpoint(ModuleSource):
    def __init__(self, config: Document, arrays: Mapping[str, Array]) -> None:
        self._config, self._tensors = config, _FloatTensors(arrays)
        module, properties = trace_decoder(family_of(config), self._tensors)
        main = module["main"]
        names = (*self._tensors.used, *dict.fromkeys(node.site.name for node in main.body.nodes))
        super().__init__(Module((replace(main, source_names=names),)))
        name = config.need("model_type", str)
        self.description = replace(self.description, name=name, properties=(*properties.items(),))

    def portable(self) -> Portable:
        return Portable(self._config, {n: v.array() for n, v in self._tensors.used.items()})


class _FloatTensors:
    """Plain arrays as `nn.Tensors`."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self.used: dict[str, ir.Value] = {}

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._arrays

    def constant(self, name: str, shape: tuple[int, ...]) -> ir.Value:
        if name not in self:
            raise ModelError(f"the checkpoint has no tensor {name}")
        if name not in self.used:
            self.used[name] = ir.constant(self._arrays[self._key(name)], name=name)
        if (found := list(self.used[name].shape)) != list(shape):
            raise ModelError(f"{name} is {found}, where config.json implies {list(shape)}")
        return self.used[name]

    def are_equal(self, one: str, other: str) -> bool:
        a, b = (self._arrays[self._key(name)].reshape(-1) for name in (one, other))
        for start in range(0, max(a.size, b.size), _COMPARED_AT_ONCE):
            part = slice(start, start + _COMPARED_AT_ONCE)
            is_equal = np.array_equal(a[part], b[part])
            drop_pages([a, b])
            if not is_equal:
                return False
        return True

    def _key(self, name: str) -> str:
        """A model saved without its head lacks the prefix, and a wrapped one has it twice."""
        keys = name, name.removeprefix(_PREFIX), _PREFIX + name
        return next((key for key in keys if key in self._arrays), name)
