"""Older opsets give as attributes what newer ones take as inputs."""

import inspect
from collections.abc import Callable
from typing import Any

from devices.kernel.dtypes import DType
from engine import ir
from engine.frontends.onnx.registry import F, operator


def with_attributes(name: str, since: int = 1, **inputs: DType) -> Callable[[F], F]:
    """Registers a function for the older form too. `inputs` are those after its first, in order."""

    def register(function: F) -> F:
        def older(x: ir.Value, **attributes: Any) -> Any:
            given = [(attributes.pop(key, None), dtype) for key, dtype in inputs.items()]
            constants = [None if v is None else ir.constant(v, dtype) for v, dtype in given]
            return function(x, *constants, **attributes)

        # The importer reads a signature for `outputs` and `opset`.
        first, *others = inspect.signature(function).parameters.values()
        keywords = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in inputs]
        keywords += [each for each in others if each.kind == each.KEYWORD_ONLY]
        vars(older)["__signature__"] = inspect.Signature([first, *keywords])
        operator(name, since=since)(older)
        return function

    return register
