"""The part of `onnxruntime.transformers` that libraries use at run time, for where it is absent."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from engine.errors import InputError
from engine.ort.session import InferenceSession, NodeArg

__all__ = ["TypeHelper"]


class TypeHelper:
    """Converts between names such as "tensor(float)" and ONNX's, NumPy's and PyTorch's types."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_inputs())

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_outputs())

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        element = ort_type.removeprefix("tensor(").removesuffix(")")
        return int(TensorProto.DataType.Value(element.upper()))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return helper.tensor_dtype_to_np_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        import torch

        return getattr(torch, np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return np.dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {p.name: TypeHelper.ort_type_to_onnx_type(p.type) for p in _ports(ort_session)}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {p.name: TypeHelper.ort_type_to_numpy_type(p.type) for p in _ports(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {p.name: TypeHelper.ort_type_to_torch_type(p.type) for p in _ports(ort_session)}


def _ports(session: InferenceSession) -> list[NodeArg]:
    return [*session.get_inputs(), *session.get_outputs()]


def _type_of(name: str, ports: list[NodeArg]) -> str:
    for port in ports:
        if port.name == name:
            return port.type
    raise InputError(f"the session has no {name!r}")
