"""Checkpoints of language models: config.json with safetensors, or GGUF. No code is run."""
