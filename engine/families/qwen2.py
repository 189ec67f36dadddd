"""Qwen2: Llama with biases on Q, K and V, and perhaps windows in its later layers."""

from dataclasses import replace
from typing import Self

from engine.families.llama import Llama
from engine.families.mistral import sliding_windows
from engine.files.documents import Document


class Qwen2(Llama):
    DEFAULTS = Llama.DEFAULTS | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }

    @classmethod
    def read(cls, config: Document) -> Self:
        llama, first = super().read(config), config.need("max_window_layers", int, 28)
        slides = config.need("use_sliding_window", bool, False)
        windows = sliding_windows(config, len(llama.windows), first, slides)
        return replace(llama, windows=windows, qkv_bias=True, output_bias=False, mlp_bias=False)
