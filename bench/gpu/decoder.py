"""How fast a Llama-shaped decoder with random int4 weights reads them, as a share of bandwidth."""

import json
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

import engine
from bench.gpu.timing import Setting, fully_tuned
from devices import get_device
from devices.kernel.dtypes import F16, U8, Array
from engine.tools.comparison.differences import difference

TARGET = 0.7
_BLOCK, _TOLERANCE = 32, 3e-2


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    vocabulary: int
    #: Of the prompt, and again of the reply.
    tokens: int


SEVEN_B, TINY = Shape(32, 4096, 11008, 32, 32000, 128), Shape(2, 64, 64, 2, 64, 4)


def share_of_bandwidth(setting: Setting) -> float:
    shape = TINY if setting.emulated else SEVEN_B
    _check_one_layer(shape._replace(layers=1), setting)
    folder = setting.folder / "decoder"
    nbytes = write(folder, shape)
    generator = engine.Generator(folder, config=setting.config)
    prompt = np.random.default_rng(0).integers(shape.vocabulary, size=shape.tokens).tolist()
    for _ in range(2):  # The first reply grows the cache, and captures the graphs.
        reply = generator.tokens(prompt, max_new_tokens=shape.tokens, temperature=0)
        marks = [time.perf_counter() for _ in reply]
    step = statistics.median(end - start for start, end in pairwise(marks))
    ceiling = get_device("cuda:0").ceiling(None)
    assert ceiling is not None
    print(
        f"  {1 / step:.1f} tokens a second; {nbytes / 1e9:.2f} GB of codes and scales at "
        f"{nbytes / step / 1e9:,.0f} GB/s, where a bare read has "
        f"{ceiling.bytes_per_second / 1e9:,.0f} GB/s"
    )
    return nbytes / step / ceiling.bytes_per_second


def _check_one_layer(shape: Shape, setting: Setting) -> None:
    """Against the CPU. It has the whole model's kernels, and so tunes them too."""
    write(folder := setting.folder / "layer", shape)
    ids = np.random.default_rng(1).integers(shape.vocabulary, size=(1, shape.tokens + 3))

    def logits(**settings: Any) -> list[Array]:
        model = engine.load(folder / "model.onnx", config=setting.config, **settings)
        stream = model.stream(last={"logits": 1})
        return [
            stream(input_ids=ids[:, start:stop], attention_mask=np.ones_like(ids[:, :stop]))[
                "logits"
            ]
            for start, stop in pairwise([0, *range(shape.tokens, ids.size + 1)])
        ]

    got = fully_tuned(logits)
    error = difference(got, logits(device="cpu"))
    print(f"  one layer differs from the CPU's by {error:.1e}")
    assert error <= _TOLERANCE and np.isfinite(got).all(), "wrong answers"


def write(folder: Path, shape: Shape) -> int:
    """A float16 export. Gives the bytes of the weights that every step reads."""
    folder.mkdir(exist_ok=True)
    with (folder / "weights").open("wb") as file:
        writer = _Writer(shape, file)
        onnx.save(writer.model(), folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 4 * shape.tokens}))
    return writer.product_bytes


class _Writer:
    """Each weight goes straight to the file."""

    def __init__(self, shape: Shape, file: BinaryIO) -> None:
        self.shape, self.file, self.random = shape, file, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.product_bytes = 0

    def model(self) -> onnx.ModelProto:
        layers, width, inner, heads, vocabulary, tokens = self.shape
        size = width // heads
        angles = np.outer(range(4 * tokens), 1e4 ** -np.arange(0, 1, 2 / size))
        tables = [self.weight(turn(angles).astype(F16)) for turn in (np.cos, np.sin)]
        one = self.op("Constant", value_ints=[1])
        last = self.op("Sub", self.op("ReduceSum", "attention_mask", one, keepdims=0), one)
        total = self.op("Shape", "attention_mask", start=1)
        lengths = [self.op("Cast", each, to=TensorProto.INT32) for each in (last, total)]
        words = self.random.standard_normal((vocabulary, width), np.float32).astype(F16)
        x = self.op("Gather", self.weight(words), "input_ids")
        for layer in range(layers):
            y = self.norm(x)
            parts = [self.linear(y, width, width) for _ in "qkv"]
            inputs = [*parts, *_cache("past_key_values", layer), *lengths, *tables]
            options = {"num_heads": heads, "kv_num_heads": heads, "do_rotary": 1}
            y = self.op("GroupQueryAttention", *inputs, domain="com.microsoft", **options)
            self.nodes[-1].output.extend(_cache("present", layer))
            y = self.norm(x := self.op("Add", x, self.linear(y, width, width)))
            gate = self.linear(y, width, inner)
            gate = self.op("Mul", gate, self.op("Sigmoid", gate))
            y = self.op("Mul", gate, self.linear(y, width, inner))
            x = self.op("Add", x, self.linear(y, inner, width))
        self.linear(self.norm(x), width, vocabulary)
        self.nodes[-1].output[0] = "logits"

        def caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
            names = [name for layer in range(layers) for name in _cache(prefix, layer)]
            return [_port(name, TensorProto.FLOAT16, heads, length, size) for name in names]

        ids = _port("input_ids", TensorProto.INT64, "new")
        mask = _port("attention_mask", TensorProto.INT64, "total")
        logits = _port("logits", TensorProto.FLOAT16, "new", vocabulary)
        ports = (
            [ids, mask, *caches("past_key_values", "past")],
            [logits, *caches("present", "total")],
        )
        graph = helper.make_graph(self.nodes, "decoder", *ports, self.weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def linear(self, x: str, k: int, n: int) -> str:
        """The scales keep the size of `x`, so that no layer overflows."""
        codes = self.random.integers(0, 1 << 64, n * k // 16, np.uint64).view(U8)
        scales = (self.random.standard_normal((n, k // _BLOCK), np.float32) / (5 * k**0.5)).astype(
            F16
        )
        self.product_bytes += codes.nbytes + scales.nbytes
        parts = self.weight(codes.reshape(n, -1, _BLOCK // 2)), self.weight(scales)
        sizes = {"K": k, "N": n, "bits": 4, "block_size": _BLOCK}
        return self.op("MatMulNBits", x, *parts, domain="com.microsoft", **sizes)

    def norm(self, x: str) -> str:
        gains = self.random.uniform(0.9, 1.1, self.shape.width).astype(F16)
        return self.op("SimplifiedLayerNormalization", x, self.weight(gains), epsilon=1e-5)

    def weight(self, array: Array) -> str:
        tensor = TensorProto(name=f"w{len(self.weights)}", dims=array.shape)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": "weights", "offset": self.file.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.file.write(array.data)
        self.weights.append(tensor)
        return str(tensor.name)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [f"v{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])


def _cache(prefix: str, layer: int) -> list[str]:
    return [f"{prefix}.{layer}.key", f"{prefix}.{layer}.value"]


def _port(name: str, dtype: int, *sizes: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, ["batch", *sizes])
