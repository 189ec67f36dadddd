"""The operators of ONNX's own domain."""
