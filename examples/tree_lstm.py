"""A child-sum Tree-LSTM over trees of any shape: `python examples/tree_lstm.py`.

The tree is an argument, so one compiled module serves them all. The weights here are random.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import engine
from engine import ir

#: A word's number, and the subtrees.
Tree: TypeAlias = tuple[int, Sequence["Tree"]]
Weights: TypeAlias = Mapping[str, NDArray[np.float32]]


def random_weights(vocabulary: int = 1000, width: int = 300, hidden: int = 150) -> Weights:
    """The gates are, in order: input, output, update and forget."""
    shapes = {
        "embedding": (vocabulary, width),
        "w": (width, 4 * hidden),
        "bias": (4 * hidden,),
        "u": (hidden, 3 * hidden),
        "u_forget": (hidden, hidden),
    }
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def random_tree(nodes: int, rng: np.random.Generator, vocabulary: int = 1000) -> Tree:
    """Each node has up to three children."""
    shares = rng.multinomial(nodes - 1, rng.dirichlet(np.ones(rng.integers(2, 4))))
    children = [random_tree(int(share), rng, vocabulary) for share in shares if share]
    return int(rng.integers(vocabulary)), children


class TreeLSTM:
    def __init__(self, weights: Weights, **settings: Any) -> None:
        b = engine.Builder()
        embedding, w, bias, u, u_forget = (b.constant(x, name=name) for name, x in weights.items())
        hidden = len(weights["u"])
        state, word = b.tensor("float32", hidden), b.tensor("int64")
        # A forest is a list of trees, each of which is a word and a forest of children.
        self.end, self.tree = b.data("Forest", End=[], Tree=[word, "Forest", "Forest"])
        self.empty = self.end()

        def gates(x: ir.Value) -> list[ir.Value]:
            return ir.split(x, 0, [hidden] * (x.size // hidden))

        def finish(sums: Sequence[ir.Value], kept: Any) -> tuple[ir.Value, ir.Value]:
            memory = ir.sigmoid(sums[0]) * ir.tanh(sums[2]) + kept
            return ir.sigmoid(sums[1]) * ir.tanh(memory), memory

        def cell(word: ir.Value, children: ir.Value, then: Callable[..., Any]) -> Any:
            """Passes the node's output and memory to `then`, whose kernels join each branch's."""

            def own() -> ir.Value:
                return ir.matmul(ir.take(embedding, word, 0), w) + bias

            def parent() -> Any:
                projected, zero = own(), b.constant(np.zeros(hidden, np.float32))
                total, kept = siblings(children, gates(projected)[3], zero, zero)
                sums = [x + y for x, y in zip(gates(projected), gates(ir.matmul(total, u)))]
                return then(*finish(sums, kept))

            return b.match(children, {self.end: lambda: then(*finish(gates(own()), 0))}, parent)

        @b.function("Forest", state, state, state, returns=[state, state])
        def siblings(forest: ir.Value, forget: ir.Value, total: ir.Value, kept: ir.Value) -> Any:
            """Adds up the trees' outputs, and what their parent keeps of their memories."""

            def add(word: ir.Value, children: ir.Value, rest: ir.Value) -> Any:
                def go_on(h: ir.Value, c: ir.Value) -> Any:
                    keep = ir.sigmoid(forget + ir.matmul(h, u_forget))
                    return siblings(rest, forget, total + h, kept + keep * c)  # a tail call

                return cell(word, children, go_on)

            return b.match(forest, {self.end: lambda: (total, kept), self.tree: add})

        @b.function(word, "Forest")
        def main(word: ir.Value, children: ir.Value) -> Any:
            return cell(word, children, lambda h, c: h)

        self.vm = engine.VirtualMachine(engine.compile(b.module(), **settings))

    def arguments(self, tree: Tree) -> tuple[int, Any]:
        word, children = tree
        forest = self.empty
        for child in children:
            below, grandchildren = self.arguments(child)
            forest = self.tree(below, grandchildren, forest)
        return word, forest

    def __call__(self, tree: Tree) -> Any:
        """The root's hidden state."""
        return self.vm.invoke("main", *self.arguments(tree))[0]


if __name__ == "__main__":
    model, generator = TreeLSTM(random_weights()), np.random.default_rng(0)
    for size in (1, 7, 100):
        print(f"{size:3} nodes: {model(random_tree(size, generator))[:4]} ...")
