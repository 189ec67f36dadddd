"""PyTorch modules, through its own ONNX exporter. It needs the extra `torch`."""

from engine.pytorch.dynamo import backend
from engine.pytorch.model import TorchModel

__all__ = ["TorchModel", "backend"]
