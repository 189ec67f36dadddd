"""A GGUF file's keys and tensors, as the config.json and the checkpoint that it was made from."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from devices.kernel.dtypes import F32, Array, dtype_named
from devices.system.mappings import drop_pages
from engine.errors import ModelError, UnsupportedError
from engine.files.documents import Document
from engine.frontends.checkpoints.checkpoint import Checkpoint, Quantised
from engine.frontends.checkpoints.gguf_file import FLOATS, Header, Tensor
from engine.frontends.common.gguf_blocks import BLOCK_TYPES


@dataclass(frozen=True)
class Architecture:
    model_type: str
    #: Whether the two rows of Q or K that RoPE turns together were made neighbours.
    is_interleaved: bool = False
    #: What it adds to `_KEYS` and to `_LAYER_MODULES`, or changes in them.
    keys: Mapping[str, str] = field(default_factory=dict)
    modules: Mapping[str, str] = field(default_factory=dict)


ARCHITECTURES = {
    "llama": Architecture("llama", is_interleaved=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
}
#: Keys below the architecture's name, and those of config.json that they are.
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "vocab_size": "vocab_size",
}
_REQUIRED = (
    "context_length", "embedding_length", "block_count", "feed_forward_length",
    "attention.head_count", "attention.layer_norm_rms_epsilon",
)  # fmt: skip
#: Likewise within `rope.scaling`.
_ROPE_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
#: Tensors that divide RoPE's frequencies.
_ROPE_TENSORS = {
    "rope_freqs.weight": "frequency_factors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
#: Keys that ask for nothing when they have these values. Any other key is refused.
_IDLE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("expert_count", "expert_used_count", "nextn_predict_layers"), (0,)),
    **dict.fromkeys(("pooling_type", "attention.sliding_window"), (0,)),
    "attention.causal": (True,),
    "rope.scaling.finetuned": (False, True),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
#: Keys outside the architecture's, with which the weights would mean something else.
_REFUSED = "adapter.", "prism."
_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_NAME = re.compile(r"(?:blk\.(0|[1-9][0-9]{0,5})\.)?(\w+)\.(weight|bias)", re.ASCII)
_MOST_PAIRS = 1 << 15


class GgufModel:
    def __init__(self, headers: list[Header]) -> None:
        self._keys = keys = headers[0].keys
        self._tensors = {name: t for header in headers for name, t in header.tensors.items()}
        if (kind := keys.need("general.type", str, "model")) != "model":
            raise UnsupportedError(f"{keys.label} is not a model: its general.type is {kind!r:.60}")
        self._name = keys.need("general.architecture", str)
        if self._name not in ARCHITECTURES:
            raise UnsupportedError(
                f"{keys.label}: the architecture {self._name!r:.60} is not implemented; "
                f"a GGUF file may be {', '.join(ARCHITECTURES)}"
            )
        self._architecture = ARCHITECTURES[self._name]
        self.config = Document(self._config(), keys.label)
        self._names = {n: self._renamed(n) for n in self._tensors if n not in _ROPE_TENSORS}

    def outline(self) -> Checkpoint:
        """Zeros in the tensors' shapes. It shows whether they suit the config, and reads none."""
        zero = np.zeros((), F32)
        arrays = {
            name: np.broadcast_to(zero, self._tensors[own].shape)
            for own, name in self._names.items()
        }
        return Checkpoint(self.config, arrays, needed=frozenset(arrays))

    def tensors(self) -> Iterator[tuple[str, Array | Quantised]]:
        mappings = [file.array() for file in {tensor.file for tensor in self._tensors.values()}]
        for own, name in self._names.items():
            tensor = self._tensors[own]
            rows = tensor.rows()
            if tensor.type in FLOATS:
                yield (
                    name,
                    self._in_order(
                        own, rows.view(dtype_named(FLOATS[tensor.type])).reshape(tensor.shape)
                    ),
                )
            else:
                kind, lead = BLOCK_TYPES[tensor.type], tensor.shape[:-1]
                parts = [self._in_order(own, part.reshape(*lead, -1)) for part in kind.parts(rows)]
                yield name, Quantised(kind.format, tensor.shape[-1], parts)
            drop_pages(mappings)

    def _in_order(self, name: str, rows: Array) -> Array:
        """As transformers has them: all of a head's first rows of a pair, and then the second."""
        if not self._architecture.is_interleaved or not re.search(r"\.attn_[qk]\.", name):
            return rows
        pairs = rows.reshape(-1, self.config.need("head_dim", int) // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)

    def _renamed(self, name: str) -> str:
        if match := _NAME.fullmatch(name):
            layer, module, kind = match.groups()
            modules = _LAYER_MODULES | dict(self._architecture.modules) if layer else _MODULES
            if module in modules:
                return f"model.layers.{layer}." * bool(layer) + f"{modules[module]}.{kind}"
        raise UnsupportedError(f"{self._keys.label}: the tensor {name!r:.80} is not implemented")

    def _config(self) -> dict[str, Any]:
        label, prefix = self._keys.label, f"{self._name}."
        own = {
            k.removeprefix(prefix): v for k, v in self._keys.entries.items() if k.startswith(prefix)
        }
        for key in (key for key in self._keys.entries if key.startswith(_REFUSED)):
            raise UnsupportedError(f"{label}: {key!r:.80} is not implemented")
        for key, value in own.items():
            if type(value) not in (int, float, bool, str):
                raise UnsupportedError(
                    f"{label}: {prefix + key!r:.80} is not implemented as a list"
                )
        for key in _REQUIRED:
            self._keys.need(prefix + key, float if key.endswith("epsilon") else int)
        names = _KEYS | dict(self._architecture.keys)
        config = {name: own.pop(key) for key, name in names.items() if key in own}
        heads = self._keys.positive(f"{prefix}attention.head_count", int)
        table = self._tensors.get("token_embd.weight")
        biases = {name.split(".")[-2][:3] for name in self._tensors if name.endswith(".bias")}
        config = {
            "model_type": self._architecture.model_type,
            "num_key_value_heads": heads,
            "head_dim": config["hidden_size"] // heads,
            "vocab_size": table and table.shape[0],
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "attention_bias": "att" in biases,
            "mlp_bias": "ffn" in biases,
            "bos_token_id": self._keys.get("tokenizer.ggml.bos_token_id", int),
            "rope_scaling": self._rope_scaling(own),
        } | config
        if self._name == "llama" and own.get("attention.sliding_window"):
            config |= {
                "model_type": "mistral",
                "sliding_window": own.pop("attention.sliding_window"),
            }
        whole_head = ("attention.value_length", "rope.dimension_count")
        idle = _IDLE | dict.fromkeys(whole_head, (config["head_dim"],))
        for key, value in own.items():
            if value not in idle.get(key, ()):
                raise UnsupportedError(
                    f"{label}: {prefix + key!r:.80} = {value!r:.60} is not implemented"
                )
        return config

    def _rope_scaling(self, own: dict[str, Any]) -> dict[str, Any]:
        """Takes the keys that it honours out of `own`. As in llama.cpp, a bare factor is linear."""
        prefix = "rope.scaling."
        found = {"rope_type": "linear", "factor": own.pop("rope.scale_linear", 0)}
        found |= {name: own.pop(prefix + k) for k, name in _ROPE_KEYS.items() if prefix + k in own}
        found["factor"] = found["factor"] or 1.0
        for name in _ROPE_TENSORS.keys() & self._tensors.keys():
            found[_ROPE_TENSORS[name]] = self._factors(name, self._tensors[name])
        if found["rope_type"] == "none":
            found["rope_type"] = "default"
        if (kind := found["rope_type"]) != "longrope" and {"short_factor", "long_factor"} & {
            *found
        }:
            raise UnsupportedError(f"{self._keys.label}: rope_factors_long needs longrope scaling")
        if kind in ("yarn", "longrope"):
            settings = Document(
                found | {"more": own.pop(prefix + "attn_factor", 1)}, self._keys.label
            )
            usual = 1 + 0.1 * math.log(max(settings.positive("factor", float), 1)) * (
                kind == "yarn"
            )
            gain = settings.positive("attention_factor", float, usual)
            found["attention_factor"] = gain * settings.positive("more", float)
        return dict(sorted(found.items()))

    def _factors(self, name: str, tensor: Tensor) -> list[float]:
        if tensor.type not in FLOATS or math.prod(tensor.shape) > _MOST_PAIRS:
            raise ModelError(f"{self._keys.label}: {name} must be a float for each pair of a head")
        data = tensor.file.read(tensor.offset, tensor.nbytes)
        return list(map(float, np.frombuffer(data, dtype_named(FLOATS[tensor.type]))))
