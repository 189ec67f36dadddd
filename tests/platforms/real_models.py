"""MiniLM and an int4 decoder give right answers: python -m tests.platforms.real_models STEP

`fetch` downloads them and prints the folder of the hub's cache. `cold` expects the engine's cache
to be empty, and `cached` expects it to have all that is needed.
"""

import os
import sys

import numpy as np
from huggingface_hub import constants, hf_hub_download, snapshot_download

import engine
from devices import counters
from examples.embed import REPO, SENTENCES, tokenize

DECODER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def fetch():
    for name in "tokenizer.json", "onnx/model.onnx":
        hf_hub_download(REPO, name)
    snapshot_download(
        DECODER, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )
    print(constants.HF_HUB_CACHE)


def check_encoder():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    feed = tokenize(SENTENCES)
    (got,) = engine.load(f"hf://{REPO}/onnx/model.onnx", device="cpu").run(feed)
    oracle = onnxruntime.InferenceSession(hf_hub_download(REPO, "onnx/model.onnx"))
    difference = np.abs(got - oracle.run(None, feed)[0]).max()
    print(f"MiniLM is within {difference:.1e} of ONNX Runtime")
    assert difference < 1e-4


def check_decoder():
    generator = engine.Generator(f"hf://{DECODER}", device="cpu", weights="int4")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = "".join(generator.chat(question, temperature=0, max_new_tokens=12))
    print(f"SmolLM2 in int4 says {answer!a}")
    assert "Paris" in answer


def main(step):
    if step == "fetch":
        return fetch()
    for check in check_encoder, check_decoder:
        before = counters["compiles"]
        check()
        assert (counters["compiles"] > before) == {"cold": True, "cached": False}[step]


if __name__ == "__main__":
    main(sys.argv[1])
