"""What the operators of ONNX and of ATen are both written with."""
