"""Llama: pre-norm blocks of grouped-query attention with RoPE, and a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from engine import nn
from engine.errors import ModelError
from engine.files.documents import Document
from engine.ir import Value

_MOST_LAYERS, _WIDEST_HEAD = 4096, 1 << 16


@dataclass(frozen=True)
class Llama:
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }

    vocabulary: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope: nn.Rope
    activation: Callable[[Value], Value]
    #: For each layer, how many positions a token sees, itself included; None for all.
    windows: tuple[int | None, ...]
    is_tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, config: Document) -> Self:
        width, heads = (config.positive(key, int) for key in ("hidden_size", "num_attention_heads"))
        kv_heads = config.positive("num_key_value_heads", int, heads)
        head_size = config.positive("head_dim", int, width // heads)
        if heads % kv_heads or head_size % 2 or head_size > _WIDEST_HEAD:
            sizes = f"{heads} heads of size {head_size} with {kv_heads} for keys"
            raise ModelError(f"{config.label}: there cannot be {sizes}")
        if (layers := config.positive("num_hidden_layers", int)) > _MOST_LAYERS:
            raise ModelError(f"{config.label}: {layers} layers are more than {_MOST_LAYERS}")
        if not (epsilon := config.need("rms_norm_eps", float, 1e-6)) >= 0:
            raise ModelError(f"{config.label}: rms_norm_eps cannot be {epsilon}")
        return cls(
            vocabulary=config.positive("vocab_size", int),
            width=width,
            inner_width=config.positive("intermediate_size", int),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            epsilon=epsilon,
            rope=nn.Rope.read(config, head_size),
            activation=nn.activation_named(config.need("hidden_act", str, "silu")),
            windows=(None,) * layers,
            is_tied=config.need("tie_word_embeddings", bool, False),
            qkv_bias=config.need("attention_bias", bool, False),
            output_bias=config.need("attention_bias", bool, False),
            mlp_bias=config.need("mlp_bias", bool, False),
        )

    def logits(self, step: nn.Step, w: nn.Weights) -> Value:
        table, head = w["model.embed_tokens"], w["lm_head"]
        table, head = nn.tied(table, head) if self.is_tied else (table, head)
        x = self.embed(step.ids, table)
        for layer in range(len(self.windows)):
            x = self.block(x, w["model.layers"][layer], step, layer)
        return nn.linear(self.norm(step.in_given_order(x), w["model.norm"]), head, self.vocabulary)

    def embed(self, ids: Value, w: nn.Weights) -> Value:
        return nn.embedding(ids, w, self.vocabulary, self.width)

    def block(self, x: Value, w: nn.Weights, step: nn.Step, layer: int) -> Value:
        x = x + self.attention(self.norm(x, w["input_layernorm"]), w["self_attn"], step, layer)
        return x + self.mlp(self.norm(x, w["post_attention_layernorm"]), w["mlp"])

    def attention(self, x: Value, w: nn.Weights, step: nn.Step, layer: int) -> Value:
        q, k, v = self.qkv(x, w)
        w.begin("Attention")
        q, k = step.rope(q, self.rope), step.rope(k, self.rope)
        y = step.attention(layer, q, k, v, self.windows[layer])
        return nn.linear(y, w["o_proj"], self.width, self.output_bias)

    def qkv(self, x: Value, w: nn.Weights) -> list[Value]:
        counts = {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        return [
            nn.split_heads(nn.linear(x, w[name], heads * self.head_size, self.qkv_bias), heads)
            for name, heads in counts.items()
        ]

    def mlp(self, x: Value, w: nn.Weights) -> Value:
        return nn.gated_mlp(x, w, self.inner_width, self.activation, self.mlp_bias)

    def norm(self, x: Value, w: nn.Weights) -> Value:
        return nn.rms_norm(x, nn.gains(x, w), self.epsilon)
