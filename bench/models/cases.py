"""A case is one set of a model's inputs, kept as FOLDER/CASE.npz beside FOLDER/model.onnx."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

#: Beside a language model: its weights for llama.cpp.
GGUF = "q4_0.gguf"

Feed = dict[str, np.ndarray]
Cases = dict[str, Feed]
Random = np.random.Generator
#: Writes a model to the path, and gives its cases.
Maker = Callable[[Path, Random], Cases]


def floats(random: Random, *shape: int, scale: float = 1.0) -> np.ndarray:
    return (random.standard_normal(shape) * scale).astype(np.float32)


def exact_of(path: Path) -> Path:
    """Where the float32 form of a model in narrow numbers is, given any file of its folder."""
    return path.with_name("exact.onnx")


def is_decoding(case: Path) -> bool:
    return case.stem.startswith("decode")


def next_step(feed: Feed, outputs: list[np.ndarray]) -> Feed:
    """A decoder's inputs for one more token. Its outputs are the logits and then the cache."""
    cache = [name for name in feed if name.startswith("past_key_values.")]
    mask = np.pad(feed["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
    following = feed | dict(zip(cache, outputs[1:], strict=True)) | {"attention_mask": mask}
    if "position_ids" in feed:
        following["position_ids"] = feed["position_ids"] + 1
    return following
