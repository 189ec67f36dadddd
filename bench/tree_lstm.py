"""The example's Tree-LSTM beside the same model in PyTorch eager: `python -m bench.tree_lstm`.

Each side starts from the same Python trees, and is timed at its better count of threads. They take
turns, so that both meet the same drift of the machine. The exit status is 1 if the answers differ,
or if the engine is not `--at-least` times as fast.
"""

import argparse
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from examples.tree_lstm import Tree, TreeLSTM, Weights, random_tree, random_weights

TREES, NODES, REPEATS, ROUNDS = 20, 40, 15, 7


def in_pytorch(weights: Weights) -> Callable[[Tree], Any]:
    """One product for all the gates, and one for all the children of a node."""
    embedding, w, bias, u, u_forget = map(torch.from_numpy, weights.values())
    hidden = len(u)

    def cell(tree: Tree) -> tuple[torch.Tensor, torch.Tensor]:
        word, children = tree
        gates, forget = torch.addmm(bias, embedding[word : word + 1], w).split(3 * hidden, 1)
        if children:
            h, c = map(torch.cat, zip(*map(cell, children)))
            gates = torch.addmm(gates, h.sum(0, keepdim=True), u)
            kept = (torch.addmm(forget, h, u_forget).sigmoid() * c).sum(0, keepdim=True)
        admit, emit, update = gates.chunk(3, 1)
        memory = admit.sigmoid() * update.tanh()
        memory = memory + kept if children else memory
        return emit.sigmoid() * memory.tanh(), memory

    return torch.inference_mode()(lambda tree: cell(tree)[0][0].numpy())


def microseconds_a_node(model: Callable[[Tree], Any], trees: Sequence[Tree]) -> float:
    """From each tree's best time."""
    best = (min(timeit.repeat(partial(model, tree), number=1, repeat=REPEATS)) for tree in trees)
    return sum(best) / (TREES * NODES) * 1e6


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--at-least", type=float, default=3.0)
    wanted = cli.parse_args().at_least
    weights, rng = random_weights(), np.random.default_rng(0)
    trees, peer = [random_tree(NODES, rng) for _ in range(TREES)], in_pytorch(weights)
    ours, theirs = {}, {}
    for threads in (1, 2):
        model = TreeLSTM(weights, device="cpu", threads=threads)
        torch.set_num_threads(threads)
        for tree in trees:
            np.testing.assert_allclose(model(tree), peer(tree), atol=1e-4)
        rounds = []
        for _ in range(ROUNDS):
            peer_time = microseconds_a_node(peer, trees)
            time.sleep(0.5)  # The peer's idle threads spin for a while.
            rounds.append((microseconds_a_node(model, trees), peer_time))
        ours[threads], theirs[threads] = np.min(rounds, axis=0)
        print(
            f"threads={threads}: engine {ours[threads]:.1f}, PyTorch {theirs[threads]:.1f} µs/node"
        )
    ratio = min(theirs.values()) / min(ours.values())
    print(f"the engine is {ratio:.2f} times as fast")
    return int(ratio < wanted)


if __name__ == "__main__":
    sys.exit(main())
