"""Turns a reference model into narrow numbers with the tools that publishers use.

Each function leaves an exact.onnx beside the model, against which rounding is judged.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from bench.models.cases import Cases, Feed, Maker, Random, exact_of, floats


def halved(make: Maker, path: Path, random: Random) -> Cases:
    """Float16, with float32 at its ports, as the Hub's `model_fp16.onnx` files are."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    cases = _make_exact(make, path, random)
    model = convert_float_to_float16(onnx.load(exact_of(path)), keep_io_types=True)
    OnnxModel(model).topological_sort()
    onnx.save(model, path)
    return cases


def quantised(make: Maker, path: Path, random: Random) -> Cases:
    """Static int8 in QDQ form, with a scale for each channel."""
    from onnxruntime.quantization import QuantType, quantize_static

    cases = _make_exact(make, path, random)
    feeds = iter(cases.values())
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(
        exact_of(path), path, reader, per_channel=True, activation_type=QuantType.QUInt8
    )
    return cases


def genai_folder(checkpoint: str, folder: Path) -> None:
    """What ONNX Runtime GenAI's builder makes of a checkpoint's folder or repository, in int4."""
    import onnxruntime_genai  # noqa: F401  So that its absence is an ImportError.

    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        command += ["-i" if Path(checkpoint).is_dir() else "-m", checkpoint, "-o", str(folder)]
        command += ["-p", "int4", "-c", scratch, "--extra_options", "hf_token=false"]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"GenAI's builder failed:\n{done.stderr[-2000:]}")


def int4_decoder(repo: str, path: Path, random: Random) -> Cases:
    """Its exact form has the same weights, and leaves the activations in float32."""
    genai_folder(repo, path.parent)
    exact = onnx.load(path, load_external_data=False)
    for node in exact.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    exact_of(path).write_bytes(exact.SerializeToString())
    layout = json.loads(path.with_name("genai_config.json").read_bytes())["model"]["decoder"]
    layers, heads = range(layout["num_hidden_layers"]), layout["num_key_value_heads"]
    names = [f"past_key_values.{layer}.{kind}" for layer in layers for kind in ("key", "value")]

    def feed(new: int, past: int) -> Feed:
        return {
            "input_ids": random.integers(0, 20000, (1, new)),
            "attention_mask": np.ones((1, past + new), np.int64),
        } | {name: floats(random, 1, heads, past, layout["head_size"], scale=0.3) for name in names}

    return {"prefill64": feed(64, 0), "decode128": feed(1, 128)}


def _make_exact(make: Maker, path: Path, random: Random) -> Cases:
    with tempfile.TemporaryDirectory() as folder:
        cases = make(Path(folder, path.name), random)
        onnx.save(onnx.load(Path(folder, path.name)), exact_of(path))
    return cases
