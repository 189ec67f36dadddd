"""Writes a checkpoint as the graph that ONNX Runtime GenAI's builder would make of it.

Activations are float32. The weights stay as they are stored, each behind a Cast.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from devices.kernel.dtypes import Array
from engine.files.documents import Document
from engine.frontends.checkpoints.architecture import Architecture
from engine.frontends.checkpoints.rotary import rotary_tables
from engine.frontends.checkpoints.tensors import Tensors

_MICROSOFT = "com.microsoft"
_EMBEDDING = "model.embed_tokens"


def write_decoder(config: Document, tensors: Tensors) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A model with no initialisers, and the arrays that it names."""
    writer = _Writer(config, tensors)
    return writer.model(), writer.weights


class _Writer:
    def __init__(self, config: Document, tensors: Tensors) -> None:
        self.shape = shape = Architecture.read(config)
        self.tensors, self.nodes = tensors, list[onnx.NodeProto]()
        cos, sin = rotary_tables(config, shape.head_size, shape.context)
        self.weights: dict[str, Array] = {"cos_cache": cos, "sin_cache": sin}

    def model(self) -> onnx.ModelProto:
        shape, lengths = self.shape, self.lengths()
        table = self.stored(f"{_EMBEDDING}.weight", shape.vocabulary, shape.width)
        rows = self.op(_EMBEDDING, "Gather", table, "input_ids")
        x = self.op(_EMBEDDING, "Cast", rows, to=TensorProto.FLOAT)
        for layer in range(len(shape.windows)):
            at = f"model.layers.{layer}"
            y = self.attention(layer, self.norm(f"{at}.input_layernorm", x, shape.width), lengths)
            x = self.op(f"{at}.self_attn", "Add", x, y)
            y = self.mlp(f"{at}.mlp", self.norm(f"{at}.post_attention_layernorm", x, shape.width))
            x = self.op(f"{at}.mlp", "Add", x, y)
        x = self.norm("model.norm", x, shape.width)
        self.linear(_EMBEDDING if shape.is_tied else "lm_head", x, shape.width, shape.vocabulary)
        self.nodes[-1].output[0] = "logits"

        def cache(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
            sizes: list[int | str] = ["batch_size", shape.key_heads, length, shape.head_size]
            names = (name for n in range(len(shape.windows)) for name in _cache_names(prefix, n))
            return [helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes) for name in names]

        new, total = ["batch_size", "sequence_length"], ["batch_size", "total_sequence_length"]
        inputs = [
            helper.make_tensor_value_info("input_ids", TensorProto.INT64, new),
            helper.make_tensor_value_info("attention_mask", TensorProto.INT64, total),
            *cache("past_key_values", "past_sequence_length"),
        ]
        outputs = [
            helper.make_tensor_value_info("logits", TensorProto.FLOAT, [*new, shape.vocabulary]),
            *cache("present", "total_sequence_length"),
        ]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
        graph = helper.make_graph(self.nodes, shape.family, inputs, outputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def lengths(self) -> list[str]:
        """Each sample's last position, and the length of the longest."""
        ones = self.integers("ones", [1])
        counts = self.op("last", "ReduceSum", "attention_mask", ones, keepdims=0)
        sizes = self.op("total", "Shape", "attention_mask")
        found = {
            "last": self.op("last", "Sub", counts, ones),
            "total": self.op("total", "Gather", sizes, self.integers("one", 1)),
        }
        return [self.op(at, "Cast", value, to=TensorProto.INT32) for at, value in found.items()]

    def attention(self, layer: int, x: str, lengths: list[str]) -> str:
        shape, at = self.shape, f"model.layers.{layer}.self_attn"
        parts = []
        for part, heads in zip("qkv", (shape.heads, shape.key_heads, shape.key_heads)):
            y = self.linear(f"{at}.{part}_proj", x, shape.width, heads * shape.head_size)
            if shape.family == "qwen3" and part != "v":
                y = self.norm_heads(f"{at}.{part}_norm", y, heads)
            parts.append(y)
        inputs = [*parts, *_cache_names("past_key_values", layer), *lengths]
        y = self.op(
            at,
            "GroupQueryAttention",
            *inputs,
            "cos_cache",
            "sin_cache",
            domain=_MICROSOFT,
            num_heads=shape.heads,
            kv_num_heads=shape.key_heads,
            local_window_size=shape.windows[layer] or -1,
            do_rotary=1,
        )
        self.nodes[-1].output.extend(_cache_names("present", layer))
        return self.linear(f"{at}.o_proj", y, shape.heads * shape.head_size, shape.width)

    def mlp(self, at: str, x: str) -> str:
        width, inner = self.shape.width, self.shape.inner_width
        gate = self.linear(f"{at}.gate_proj", x, width, inner)
        gate = self.op(f"{at}.act_fn", "Mul", gate, self.op(f"{at}.act_fn", "Sigmoid", gate))
        gated = self.op(at, "Mul", gate, self.linear(f"{at}.up_proj", x, width, inner))
        return self.linear(f"{at}.down_proj", gated, inner, width)

    def linear(self, at: str, x: str, inputs: int, outputs: int) -> str:
        weights = self.op(at, "Transpose", self.widened(f"{at}.weight", outputs, inputs))
        y = self.op(at, "MatMul", x, weights)
        if f"{at}.bias" not in self.tensors:
            return y
        return self.op(at, "Add", y, self.widened(f"{at}.bias", outputs))

    def norm(self, at: str, x: str, size: int) -> str:
        gains = self.widened(f"{at}.weight", size)
        return self.op(at, "SimplifiedLayerNormalization", x, gains, epsilon=self.shape.epsilon)

    def norm_heads(self, at: str, x: str, heads: int) -> str:
        size = self.shape.head_size
        apart = self.integers(f"{at}.apart", [0, 0, heads, size])
        y = self.norm(at, self.op(f"{at}.split", "Reshape", x, apart), size)
        together = self.integers(f"{at}.together", [0, 0, heads * size])
        return self.op(f"{at}.join", "Reshape", y, together)

    def stored(self, name: str, *shape: int) -> str:
        self.weights[name] = self.tensors.mapped(name, shape)
        return name

    def widened(self, name: str, *shape: int) -> str:
        return self.op(name, "Cast", self.stored(name, *shape), to=TensorProto.FLOAT)

    def integers(self, name: str, values: int | list[int]) -> str:
        self.weights[name] = np.array(values, np.int64)
        return name

    def op(self, at: str, kind: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node, named as an exporter would, and gives the name of its output."""
        name = f"/{at}/{kind}"
        self.nodes.append(helper.make_node(kind, inputs, [f"{name}/output"], name, **attributes))
        return f"{name}/output"


def _cache_names(prefix: str, layer: int) -> list[str]:
    return [f"{prefix}.{layer}.key", f"{prefix}.{layer}.value"]
