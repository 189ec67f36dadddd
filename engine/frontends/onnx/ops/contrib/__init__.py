"""ONNX Runtime's own operators, mostly of the domain com.microsoft."""
