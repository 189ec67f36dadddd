"""The ONNX importer, and the operators by family."""
