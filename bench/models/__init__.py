"""Builds the reference models, and races the engine against ONNX Runtime and OpenVINO on them."""
