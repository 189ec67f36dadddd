"""ONNX Runtime's attention operators, with their KV caches and position encodings."""
