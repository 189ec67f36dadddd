"""Embeds the "text" column of a Parquet file on Ray, with MiniLM in each worker."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import ray
import tokenizers
from huggingface_hub import snapshot_download

from engine.ray import Predictor

TOKENIZER, MODEL = "tokenizer.json", "onnx/model.onnx"


class Embedder(Predictor):
    """Puts tokens in, and one unit vector for each text out."""

    def __init__(self, model: str) -> None:
        is_local = Path(model).is_dir()
        folder = model if is_local else snapshot_download(model, allow_patterns=[TOKENIZER, MODEL])
        super().__init__(Path(folder, MODEL), outputs=["last_hidden_state"])
        tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, TOKENIZER)))
        if tokenizers.__version__.startswith("0."):  # transformers insists on this version.
            tokenizer.enable_padding()
            tokenizer.enable_truncation(256)
            self.encode = tokenizer.encode_batch
        else:
            options = {"padding": tokenizers.Padding(), "truncation": tokenizers.Truncation(256)}
            self.encode = partial(tokenizer.compile().encode_batch, **options)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        texts = [text if isinstance(text, str) else "" for text in batch["text"]]
        encodings = self.encode(texts)
        tokens = {
            "input_ids": np.array([each.ids for each in encodings]),
            "attention_mask": np.array([each.attention_mask for each in encodings]),
            "token_type_ids": np.array([each.type_ids for each in encodings]),
        }
        states = super().__call__(tokens)["last_hidden_state"]
        sums = states.sum(axis=1, where=tokens["attention_mask"][:, :, None] > 0)
        return batch | {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a Parquet file or folder")
    parser.add_argument("target", help="the folder to write Parquet files to")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="a repo or a folder")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--cpus", type=float, default=1, help="for each worker")
    parser.add_argument("--gpus", type=float, default=0, help="for each worker")
    arguments = parser.parse_args()

    embedded = ray.data.read_parquet(arguments.source).map_batches(
        Embedder,
        fn_constructor_args=[arguments.model],
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        batch_size=32,
        num_cpus=arguments.cpus,
        num_gpus=arguments.gpus,
    )
    embedded.write_parquet(arguments.target)


if __name__ == "__main__":
    main()
