"""python -m bench.generation.formats [GGUF ...]: the size, quality and speed of weight formats.

It scores a checkpoint with each setting of `weights`, and GGUF files that were made from it. Bits
are those of a portable saved file. KL is the mean divergence from the checkpoint, over 4,096 tokens
of Python's help topics. A rate is the best of three rounds, with a prompt of 128 tokens.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import engine
from bench.generation.runtimes import generator_lap

_PIECES, _LENGTH, _PROMPT, _ROUNDS = 8, 512, 128, 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.generation.formats", description=__doc__)
    parser.add_argument("gguf", nargs="*", type=Path)
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=["quality", "speed"])
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    cases = [(weights, arguments.model, weights) for weights in ("stored", "int4", "int8")]
    wanted: list[np.ndarray] = []
    for name, source, weights in [*cases, *((f.name, f, "stored") for f in arguments.gguf)]:
        generator = engine.Generator(
            source, device="cpu", threads=arguments.threads, weights=weights
        )
        line = f"{name:24}"
        if arguments.only != "speed":
            if not wanted:
                ids = generator._tokenizer.encode(" ".join(" ".join(topics.values()).split()))
                pieces = [piece[:_LENGTH] for piece in np.array_split(ids, _PIECES)]
                wanted = [_log_chances(generator.model, piece) for piece in pieces]
                count = _count_of_weights(generator.model)
            got = wanted if name == "stored" else (_log_chances(generator.model, x) for x in pieces)
            scores = [
                ((np.exp(a) * (a - b)).sum(-1).mean(), (a.argmax(-1) == b.argmax(-1)).mean())
                for a, b in zip(wanted, got)
            ]
            (loss, same), bits = np.mean(scores, 0), 8 * _saved_bytes(generator.model) / count
            line += f" {bits:5.2f} bits  KL {loss:.3f}  same first choice {same:4.0%} "
        if arguments.only != "quality":
            laps = [generator_lap(generator, _PROMPT, number) for number in range(_ROUNDS)]
            line += f" prefill {max(lap.reading for lap in laps):5.0f}"
            line += f"  decode {max(lap.decoding for lap in laps):4.0f} tokens/s"
        print(line, flush=True)


def _log_chances(model: engine.Model, ids: np.ndarray) -> np.ndarray:
    logits = model.stream()(input_ids=ids[None], attention_mask=np.ones_like(ids[None]))["logits"][
        0
    ]
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def _count_of_weights(model: engine.Model) -> int:
    with model.executable.compiler.reading() as source:
        return sum(array.size for array in source.portable().weights.values())


def _saved_bytes(model: engine.Model) -> int:
    with tempfile.TemporaryDirectory() as folder:
        model.executable.save(path := Path(folder, "model.engine"), portable=True)
        return path.stat().st_size


if __name__ == "__main__":
    main()
