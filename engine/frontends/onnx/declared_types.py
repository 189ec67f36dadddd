"""The types that an ONNX graph declares for its values."""

from typing import Any

import numpy as np
import onnx

from engine.errors import ModelError
from engine.frontends.onnx.protos import dtype_of
from engine.graph.guards import NeedsInputs
from engine.graph.types import ObjectType, OptionalType, SequenceType, TensorType, Type
from engine.ir.sizes import MAX_RANK
from engine.ir.tracer import tracer

#: No array has more axes. One with fewer, but over `MAX_RANK`, can still be passed through.
_MOST_IN_NUMPY = 64


def declared_type(proto: onnx.TypeProto, sample: Any = None, name: str = "") -> Type:
    """The type that a graph declares, with new symbols for its free sizes."""
    kind = proto.WhichOneof("value")
    if kind == "tensor_type":
        tensor = proto.tensor_type
        if tensor.HasField("shape"):
            sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim]
            labels = [d.dim_param for d in tensor.shape.dim]
        elif sample is not None:
            sizes, labels = [-1] * np.ndim(sample), [""] * np.ndim(sample)
        else:
            raise NeedsInputs(f"the rank of {name!r} is not declared")
        if len(sizes) > _MOST_IN_NUMPY:
            raise ModelError(f"{name!r} has {len(sizes)} axes, and the limit is {MAX_RANK}")
        shape = [
            size if size >= 0 else tracer().symbol(label or f"{name}[{axis}]")
            for axis, (size, label) in enumerate(zip(sizes, labels))
        ]
        return TensorType(dtype_of(tensor.elem_type), tuple(shape))
    if kind == "sequence_type" and proto.sequence_type.elem_type.HasField("tensor_type"):
        tensor = proto.sequence_type.elem_type.tensor_type
        rank = (None,) * len(tensor.shape.dim) if tensor.HasField("shape") else None
        return SequenceType(dtype_of(tensor.elem_type), rank)
    if kind == "optional_type":
        return OptionalType(declared_type(proto.optional_type.elem_type, sample, name))
    if kind == "map_type":
        values = proto.map_type.value_type
        is_plain = values.HasField("tensor_type")
        return ObjectType("map", dtype_of(values.tensor_type.elem_type) if is_plain else None)
    return ObjectType("any")
