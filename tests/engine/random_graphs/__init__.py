"""Seeded random ONNX graphs with their right answers.

`python -m tests.engine.random_graphs COUNT` checks as many as you like.
"""

import numpy as np

import engine
from tests.engine.frontends.onnx.harness import assert_same
from tests.engine.random_graphs.graph import TOLERANCE, Graph, Rejected
from tests.engine.random_graphs.steps import STEPS


def random_case(seed):
    """A model, and a list of feeds of different sizes, each with the outputs that it must give."""
    graph = Graph(np.random.default_rng(seed))
    steps, weights = zip(*STEPS)
    wanted = graph.rng.integers(2, 14)
    while len(graph.nodes) < wanted:
        step = steps[graph.rng.choice(len(steps), p=np.divide(weights, sum(weights)))]
        try:
            step(graph)
        except Rejected:
            continue
    return graph.finish()


def check_seed(seed, executors=("interpreter", "vm"), device="cpu"):
    """Asserts that each executor agrees with the oracles, and so with the other executor."""
    proto, runs = random_case(seed)
    for executor in executors:
        model = engine.load(proto, executor=executor, device=device)
        for feed, want in runs:
            given = {name: array.copy() for name, array in feed.items()}
            for port, got, right in zip(model.outputs, model.run(given), want, strict=True):
                try:
                    assert_same(got, right, TOLERANCE, TOLERANCE)
                except AssertionError as error:
                    raise AssertionError(f"{executor}, output {port.name}: {error}") from None
            assert_same(list(given.values()), list(feed.values()), 0, 0)
