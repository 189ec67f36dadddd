"""Greedy decoding that stops on a token: `python examples/greedy_decoding.py`.

The whole loop is compiled, so no Python runs between tokens on the CPU. The model is a small
recurrent one whose weights are set, with no training, to recite a line from any of its words.
"""

from typing import Any

import numpy as np

import engine
from engine import ir

WORDS = ["the", "loop", "stops", "when", "it", "reads", "a", "full", "stop", "."]
STOP = WORDS.index(".")


def decoder(**settings: Any) -> engine.Model:
    b, one_hot = engine.Builder(), np.eye(len(WORDS), dtype=np.float32)
    embedding, recurrent = b.constant(one_hot), b.constant(0.25 * one_hot)
    readout = b.constant(np.roll(one_hot, 1, axis=1))

    def step(trip: ir.Value, token: ir.Value, state: ir.Value) -> Any:
        state = ir.tanh(ir.take(embedding, token, 0) + ir.matmul(state, recurrent))
        token = b.op("ArgMax", ir.matmul(state, readout), keepdims=0)
        return b.next(token, state, go=ir.not_equal(token, STOP), collect=token)

    @b.function(b.tensor("int64"), b.tensor("int64"))
    def main(first: ir.Value, most: ir.Value) -> dict[str, ir.Value]:
        _, _, tokens = b.loop(step, [first, np.zeros(len(WORDS), np.float32)], trips=most)
        return {"tokens": tokens}

    return engine.load(b.module(), **settings)


def complete(model: engine.Model, word: str, most: int = 100) -> str:
    tokens = model(first=WORDS.index(word), most=most)["tokens"]
    return " ".join([word, *(WORDS[token] for token in tokens)])


if __name__ == "__main__":
    reciter = decoder()
    print(complete(reciter, "the"))
    print(complete(reciter, "reads"))
    print(complete(reciter, "the", most=2))
