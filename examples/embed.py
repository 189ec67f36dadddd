"""Embeds a few sentences with MiniLM on the best device present, and prints how alike they are."""

import time

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

import engine

REPO = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A man is playing the guitar on a stage.",
    "Someone performs a song in front of a crowd.",
    "The central bank raised interest rates again.",
    "Borrowing money just became more expensive.",
]


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    if tokenizers.__version__.startswith("0."):  # transformers insists on this version.
        tokenizer.enable_padding()
        encodings = tokenizer.encode_batch(sentences)
    else:
        encodings = tokenizer.compile().encode_batch(sentences, padding=tokenizers.Padding())
    return {
        "input_ids": np.array([each.ids for each in encodings], np.int64),
        "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
        "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
    }


def pool(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """One unit vector for each sentence: the mean of its tokens' states."""
    sums = (states * mask[:, :, None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    feed = tokenize(SENTENCES)
    print(f"Loading {REPO}; the first time, it is downloaded and compiled.", flush=True)
    started = time.perf_counter()
    model = engine.load(f"hf://{REPO}/onnx/model.onnx")
    model(feed)
    ready = time.perf_counter()
    states = model(feed)["last_hidden_state"]
    took = time.perf_counter() - ready

    vectors = pool(states, feed["attention_mask"])
    print("\nCosine similarity")
    for sentence, row in zip(SENTENCES, vectors @ vectors.T):
        print(*(f"{value:5.2f}" for value in row), "", sentence)
    print(f"\nReady in {ready - started:.1f} s.", end=" ")
    print(f"{len(SENTENCES)} sentences took {took * 1e3:.1f} ms on {model.device}.")


if __name__ == "__main__":
    main()
