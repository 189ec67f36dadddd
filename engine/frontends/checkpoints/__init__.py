"""Hugging Face checkpoints of language models: config.json and safetensors. No code is run."""
