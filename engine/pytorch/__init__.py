"""PyTorch modules: traced to ATen, guarded, and run on the engine. It needs the extra `torch`."""

from engine.pytorch.dynamo import backend
from engine.pytorch.model import TorchModel

__all__ = ["TorchModel", "backend"]
