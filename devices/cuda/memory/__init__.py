"""GPU memory: the stream that orders its use, tensors, and their exchange with other libraries."""
