"""A graph that grows a node at a time, while an oracle works out what each node gives.

Every tensor is computed for two feeds of different sizes. Each feed also runs twice more with
rounding errors added, of opposite signs. A node whose result then moves far is rejected, so
whatever is kept has one right answer, however it is fused or reordered.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.engine.frontends.onnx.harness import oracle

OPSET = 21
FEEDS = 2
TOLERANCE = 1e-3
#: Each run's feed, and the sign of its rounding errors.
_RUNS = [(feed, sign) for feed in range(FEEDS) for sign in (0, 1, -1)]
_NOISE, _LARGEST_VALUE, _MOST_ELEMENTS = 2e-6, 1e4, 80_000
_SIZES = [0, *[1] * 5, *[2, 3, 4] * 4, *[5, 7, 8] * 2, 15, 16, 17, 24, 33, 64, 70, 257]


class Rejected(Exception):
    """The node is invalid for some feed, or has no one right answer."""


@dataclass(eq=False)
class Tensor:
    name: str
    runs: list[np.ndarray]

    @property
    def dtype(self):
        return self.runs[0].dtype

    @property
    def rank(self):
        return self.runs[0].ndim

    @property
    def feeds(self):
        return self.runs[:: len(_RUNS) // FEEDS]

    @property
    def shape(self):
        """For each axis, a tuple of its size in each feed."""
        return list(zip(*(array.shape for array in self.feeds)))


def fixed(*sizes):
    return [(size,) * FEEDS for size in sizes]


def require(condition):
    if not condition:
        raise Rejected


class Graph:
    def __init__(self, rng):
        self.rng = rng
        self.nodes, self.inputs, self.constants, self.pool = [], [], [], []
        self._is_wild = rng.random() < 0.35

    def chance(self, share=0.5):
        return bool(self.rng.random() < share)

    def choice(self, *items):
        return items[self.rng.integers(len(items))]

    def between(self, least, most):
        require(least <= most)
        return int(self.rng.integers(least, most + 1))

    def size(self):
        first = self.choice(*_SIZES)
        return (first, first if self.chance(0.6) else self.choice(*_SIZES))

    def pick(self, kinds="f", ranks=range(6)):
        """A tensor of the graph, most often a recent one, or else a new input."""
        known = [x for x in self.pool if x.dtype.kind in kinds and x.rank in ranks]
        if known and self.chance(0.93):
            return known[-1] if self.chance(0.6) else self.choice(*known)
        dtypes = [d for d in [*["f4"] * 12, "f8", "i8", "i4", "i1", "u1", "b1"] if d[0] in kinds]
        shape = [self.size() for _ in range(self.choice(*ranks))]
        self.pool.append(self.fresh(shape, self.choice(*dtypes), constant=False))
        return self.pool[-1]

    def fresh(self, shape, dtype, constant=None, least=-8, most=8):
        """A new input or constant, of whole numbers or of quarters of them."""
        shapes = [tuple(sizes[feed] for sizes in shape) for feed in range(FEEDS)]
        require(max(np.prod(s, dtype=float) for s in shapes) <= _MOST_ELEMENTS)
        arrays = [self._numbers(s, np.dtype(dtype), least, most) for s in shapes]
        if len(set(shapes)) == 1 and (self.chance() if constant is None else constant):
            return self.constant(arrays[0], dtype)
        if self._is_wild and np.dtype(dtype).kind == "f" and least < 0:
            for array in (array for array in arrays if array.size):
                array.flat[self.rng.integers(array.size, size=3)] = np.nan, np.inf, -np.inf
        return self.input(arrays)

    def input(self, arrays):
        tensor = Tensor(f"x{len(self.inputs)}", [arrays[feed] for feed, _ in _RUNS])
        self.inputs.append(tensor)
        return tensor

    def constant(self, values, dtype=np.int64):
        tensor = Tensor(f"c{len(self.constants)}", [np.array(values, dtype)] * len(_RUNS))
        self.constants.append(tensor)
        return tensor

    def ints(self, values):
        """A list of parameters, which now and then is known only at run time."""
        array = np.array(values, np.int64)
        return self.constant(array) if self.chance(0.85) else self.input([array] * FEEDS)

    def node(self, op, *inputs, outputs=1, rounds=False, finite=False, peer=False, **attributes):
        """`rounds`: even a result like 1 may be inexact. `finite`: ONNX leaves NaN open.
        `peer`: the oracle is onnxruntime, where ONNX's reference evaluator is slow or wrong."""
        given = {x.name: x for x in inputs if x}
        require(not finite or all(np.isfinite(a).all() for x in given.values() for a in x.runs))
        names = [f"t{len(self.nodes)}" + "abcd"[n] * (outputs > 1) for n in range(outputs)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, **attributes)
        results = _evaluate(node, given, peer)
        made = [Tensor(name, self._rounded(runs, rounds)) for name, runs in zip(names, results)]
        self.nodes.append(node)
        self.pool += made
        return made[0] if outputs == 1 else made

    def finish(self):
        used = {name for node in self.nodes for name in node.input}
        made = [x for x in self.pool if x not in self.inputs]
        outputs = [x for x in made if x.name not in used or self.chance(0.12)]
        inputs = [x for x in self.inputs if x.name in used]
        model = _model(
            self.nodes,
            [_declared(x, list(map(self._label, x.shape))) for x in inputs],
            [_declared(x, [None] * x.rank) for x in outputs],
            [numpy_helper.from_array(c.runs[0], c.name) for c in self.constants if c.name in used],
        )
        return model, [
            ({x.name: x.feeds[n] for x in inputs}, [y.feeds[n] for y in outputs])
            for n in range(FEEDS)
        ]

    def _label(self, sizes):
        """A size as it is declared: fixed, named, unnamed, or with a name that is used wrongly."""
        if len(set(sizes)) == 1 and self.chance(0.75):
            return sizes[0]
        return self.choice(*["n{}_{}".format(*sizes)] * 8, None, "reused")

    def _numbers(self, shape, dtype, least, most):
        numbers = self.rng.integers(max(least, 0) if dtype.kind in "ub" else least, most + 1, shape)
        return np.array({"f": numbers / 4, "b": numbers % 2}.get(dtype.kind, numbers), dtype)

    def _rounded(self, runs, rounds):
        require(all(a.size <= _MOST_ELEMENTS and a.ndim <= 5 for a in runs))
        result = []
        for exact, up, down in zip(*[iter(runs)] * 3):
            require(exact.shape == up.shape == down.shape)
            if exact.dtype.kind != "f":
                require((exact == up).all() and (exact == down).all())
                result += [exact, up, down]
                continue
            require((abs(exact[np.isfinite(exact)]) <= _LARGEST_VALUE).all())
            noise = self.rng.choice([-1, -0.6, 0.6, 1], exact.shape) * _NOISE
            result.append(exact)
            for sign, array in ((1, up), (-1, down)):
                require(np.allclose(array, exact, TOLERANCE / 8, TOLERANCE / 8, equal_nan=True))
                result.append(_disturbed(array, sign, noise, rounds))
        return result


def _disturbed(array, sign, noise, rounds):
    """Zeros change sign too: no operator promises which zero it gives."""
    with np.errstate(all="ignore"):
        is_exact = ~np.isfinite(array) | (not rounds) & (array * 16 % 1 == 0) & (abs(array) <= 64)
        moved = np.where(is_exact, array, array + sign * noise * (abs(array) + 0.1))
    return np.where(moved == 0, sign * 0.0, moved).astype(array.dtype)


def _evaluate(node, given, peer):
    """For each output, its array in each run."""
    inputs = [_declared(x, None) for x in given.values()]
    model = _model([node], inputs, map(helper.make_empty_tensor_value_info, node.output))
    feeds = [{name: x.runs[n] for name, x in given.items()} for n in range(len(_RUNS))]
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            evaluator = None if peer else ReferenceEvaluator(model)
            run = oracle(model) if peer else lambda feed: evaluator.run(None, feed)
            return list(zip(*([np.array(y) for y in run(feed)] for feed in feeds)))
    except Exception as error:
        raise Rejected from error


def _declared(tensor, shape):
    dtype = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(tensor.name, dtype, shape)


def _model(nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(nodes, "random", inputs, list(outputs), constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])
