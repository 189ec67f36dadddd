"""Runs the samples of PyTorch's OpInfo database through the back end, beside eager mode.

An operator runs wholly on the engine if no sample of it, in float32 or int64, left anything to
PyTorch. The exit status is 1 if any result differs from eager mode's.
"""

import argparse
import gc
import json
import logging
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import engine
from engine.pytorch import backend
from engine.pytorch.programs import log

DTYPES = (torch.float32, torch.int64)
#: Only the shapes and dtypes of their results are compared.
_UNINITIALISED = re.compile(r"(new_)?empty.*|resize_.*")
#: These may give any of several equal elements, so only their first result is compared. The second
#: is checked by reading the input with it.
_TIES = {"sort", "topk", "kthvalue", "median", "nanmedian", "argsort"}
_TOLERANCE = 1e-4


@dataclass
class Outcome:
    """Of one operator, in both dtypes."""

    name: str
    samples: int = 0
    #: Those with some part in PyTorch, and why.
    left: int = 0
    reasons: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        if self.wrong or not self.samples:
            return "wrong" if self.wrong else "no samples"
        return "whole" if not self.left else "partly" if self.left < self.samples else "left"


class _Call(torch.nn.Module):
    """One sample, as a function of its tensors."""

    def __init__(self, operator: Callable[..., Any], leaves: list[Any], structure: Any) -> None:
        super().__init__()
        self.operator, self.leaves, self.structure = operator, leaves, structure

    def arguments(self, tensors: list[Any]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.leaves]
        return tree_unflatten(leaves, self.structure)

    def forward(self, tensors: list[Any]) -> Any:
        return _applied(self.operator, *self.arguments(tensors))


def _applied(operator: Callable[..., Any], first: Any, args: Any, kwargs: Any) -> Any:
    return operator(first, *args, **kwargs)


class _Left(logging.Handler):
    """Collects what the back end says that it leaves to PyTorch."""

    def __enter__(self) -> list[str]:
        self.lines: list[str] = []
        self.setLevel(logging.WARNING)
        log.addHandler(self)
        return self.lines

    def __exit__(self, *_: object) -> None:
        log.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def operators() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}


def check(name: str, op: Any, way: str, most: int | None, **settings: Any) -> Outcome:
    """`most` limits the samples of each dtype, which are then spread over all of them."""
    outcome = Outcome(name)
    for dtype in (dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")):
        samples = list(enumerate(op.sample_inputs("cpu", dtype)))
        step = max(len(samples) / (most or len(samples) or 1), 1)
        for number, sample in (samples[int(n * step)] for n in range(round(len(samples) / step))):
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                try:
                    left = _check_sample(op, sample, way, settings)
                except Exception as error:
                    text = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                    outcome.wrong.append(f"{dtype}, sample {number}: {text}")
                    continue
            if left is not None:
                outcome.samples += 1
                outcome.left += bool(left)
                outcome.reasons = list(dict.fromkeys([*outcome.reasons, *left]))[:4]
    return outcome


def _check_sample(op: Any, sample: Any, way: str, settings: dict[str, Any]) -> list[str] | None:
    """What was left to PyTorch; or None if eager mode itself refuses the sample."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    # Some entries wrap their operator only to set a seed.
    wrapped = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())

    function = _Call(op.op, leaves, structure)
    ours, theirs = ([*map(_copy, filter(torch.is_tensor, leaves))] for _ in range(2))
    with _unseeded(op.op if wrapped else None):
        state = torch.get_rng_state()
        try:
            want = function(theirs)
        except Exception:
            return None
        is_random = not torch.equal(state, torch.get_rng_state())
        got, left = _WAYS[way](function, ours, settings)
    if got is not _REFUSED:
        is_defined = not is_random and not _UNINITIALISED.fullmatch(op.name)
        if op.name in _TIES:
            got, want = (_without_ties(op.name, x, sample) for x in (got, want))
        _compare((got, ours), (want, theirs), is_defined)
        assert _aliases(got, ours) == _aliases(want, theirs) or op.name in _TIES, "aliases differ"
    return left


_REFUSED = object()


def _compiled(call: _Call, tensors: list[Any], settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """What Dynamo will not put in one graph counts as left to PyTorch."""
    torch._dynamo.reset_code(_applied.__code__)
    graphs, counters = [], torch._dynamo.utils.counters
    counters.clear()

    def counted(graph: Any, examples: Any) -> Any:
        graphs.append(graph)
        return backend(graph, examples, settings)

    captures = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with _Left() as left, torch._dynamo.config.patch(captures):
        compiled = torch.compile(_applied, backend=counted, dynamic=False)
        try:
            result = compiled(call.operator, *call.arguments(tensors))
        except Exception:
            torch.compiler.reset()
            try:
                torch.compile(_applied, backend="eager")(call.operator, *call.arguments(tensors))
            except Exception as error:
                return _REFUSED, [f"Dynamo fails with no back end too: {type(error).__name__}"]
            raise
    if counters["graph_break"] or counters["unimplemented"] or not graphs:
        torch.compiler.reset()
        left.append("Dynamo breaks the graph, or makes none")
    return result, left


def _direct(call: _Call, tensors: list[Any], settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """Gives the back end a graph of one call, which saves Dynamo's time."""
    graph = torch.fx.Graph()
    nodes = [graph.placeholder(f"x{n}") for n in range(len(tensors))]
    for node, tensor in zip(nodes, tensors):
        node.meta["example_value"] = tensor
    graph.output(graph.call_function(lambda given: call(given), (nodes,)))
    with _Left() as left:
        return backend(torch.fx.GraphModule({}, graph), tensors, settings)(*tensors), left


def _loaded(function: Any, tensors: list[Any], settings: dict[str, Any]) -> tuple[Any, list[str]]:
    try:
        model = engine.load(function, example_inputs=(tensors,), **settings)
    except engine.UnsupportedError as error:
        return _REFUSED, [" ".join(str(error).split())[:200]]
    return model(tensors), []


_WAYS = {"compile": _compiled, "direct": _direct, "load": _loaded}


def _unseeded(op: Any) -> Any:
    if op is None:
        return nullcontext()
    return patch.dict(
        op.__globals__, wrapper_set_seed=lambda f, *args, **kwargs: f(*args, **kwargs)
    )


def _copy(x: Any) -> Any:
    """With the same strides, and the same place in its storage."""
    if x.layout != torch.strided:
        return x.detach().clone()
    copy = torch.empty(0, dtype=x.dtype)
    return copy.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _without_ties(name: str, result: Any, sample: Any) -> Any:
    """Positions are replaced by the elements that they point at."""
    if name != "argsort" and torch.is_tensor(result):
        return result
    values, positions = (None, result) if name == "argsort" else result
    x, position = sample.input, 1 if name in ("topk", "kthvalue") else 0
    dim = sample.kwargs.get("dim", (*sample.args, -1, -1)[position])
    if name == "topk" and not (*sample.args, True, True, True)[3]:  # They are in any order.
        values = values.sort(dim)[0]
        return values, x.gather(dim, positions).sort(dim)[0]
    return values, x.gather(
        dim, positions if positions.dim() == x.dim() else positions.unsqueeze(dim)
    )


def _aliases(result: Any, inputs: list[Any]) -> list[list[bool]]:
    """Whether each result shares its storage with each input."""
    results = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.numel()]
    return [
        [torch._C._is_alias_of(x, y) for y in inputs if y.layout == torch.strided]
        for x in results
        if x.layout == torch.strided
    ]


def _compare(got: Any, want: Any, is_defined: bool) -> None:
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if not torch.is_tensor(b):
            assert type(a) is type(b) and (a == b or a != a), f"{a!r}, not {b!r}"
        elif not is_defined:
            assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{a.dtype}{a.shape}, not {b.shape}"
        elif b.is_floating_point() or b.is_complex():
            tolerance = max(_TOLERANCE, 2 * torch.finfo(b.dtype).eps)
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
        else:
            torch.testing.assert_close(a, b, rtol=0, atol=0)


def _outcomes(arguments: argparse.Namespace) -> Iterator[Outcome]:
    path: Path | None = arguments.results
    lines = path.read_text().splitlines() if path and path.exists() else []
    done = {outcome.name: outcome for outcome in (Outcome(**json.loads(line)) for line in lines)}
    settings = {"device": "cpu", "executor": arguments.executor, "threads": 1}
    database = operators()
    gc.freeze()
    for name, op in database.items():
        if not re.fullmatch(arguments.pattern, name):
            continue
        if name not in done or done[name].kind in arguments.again:
            done[name] = check(name, op, arguments.way, arguments.samples, **settings)
            if path:
                with path.open("a") as file:
                    print(json.dumps(asdict(done[name])), file=file)
        yield done[name]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.opinfo", description=__doc__)
    parser.add_argument("pattern", nargs="?", default=".*", help="a regular expression of names")
    parser.add_argument("--way", choices=_WAYS, default="compile")
    parser.add_argument("--executor", choices=("vm", "interpreter"), default="vm")
    parser.add_argument("--samples", type=int, help="at most so many for each dtype")
    parser.add_argument("--results", type=Path, help="a file to keep them in, and to go on from")
    parser.add_argument("--again", nargs="*", default=(), help="kinds of outcome not to keep")
    torch.set_num_threads(1)
    kinds, samples = Counter[str](), 0
    for outcome in _outcomes(parser.parse_args()):
        kinds[outcome.kind] += 1
        samples += outcome.samples
        if outcome.kind != "whole":
            details = "; ".join(outcome.wrong[:2] or outcome.reasons)
            print(f"{outcome.kind:8}{outcome.name}: {details}", flush=True)
    print(f"{samples} samples; operators:", ", ".join(f"{n} {kind}" for kind, n in kinds.items()))
    return int(kinds["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
