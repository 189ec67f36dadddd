"""Qwen3: Qwen2 with a norm on each head of Q and K, and with biases only if it asks for them."""

from dataclasses import replace
from typing import Self

from engine import nn
from engine.families.qwen2 import Qwen2
from engine.files.documents import Document
from engine.ir import Value


class Qwen3(Qwen2):
    DEFAULTS = Qwen2.DEFAULTS | {"head_dim": 128}

    @classmethod
    def read(cls, config: Document) -> Self:
        bias = config.need("attention_bias", bool, False)
        return replace(super().read(config), qkv_bias=bias, output_bias=bias)

    def qkv(self, x: Value, w: nn.Weights) -> list[Value]:
        q, k, v = super().qkv(x, w)
        return [self.norm(q, w["q_norm"]), self.norm(k, w["k_norm"]), v]
