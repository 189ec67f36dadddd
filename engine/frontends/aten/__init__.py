"""ATen, the operators of PyTorch, written on `engine.ir`. Nothing here imports PyTorch."""
