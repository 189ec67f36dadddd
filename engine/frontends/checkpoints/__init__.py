"""Checkpoints of language models: config.json with safetensors, or GGUF. No code is run."""

from engine.files.mapped import MappedFile

GGUF_SUFFIX, GGUF_MAGIC = ".gguf", b"GGUF"


def is_gguf(file: MappedFile) -> bool:
    return file.read(0, len(GGUF_MAGIC)) == GGUF_MAGIC or file.label.lower().endswith(GGUF_SUFFIX)
