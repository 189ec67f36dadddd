"""Runs models on emulated GPUs that have 120%, 60% and 25% of what they need, and on the CPU.

The rest goes to the CPU, or to a second GPU that cannot hold it all either. Each row sets the
predicted peak beside the allocator's. The error is against the same model on the CPU.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import engine
from bench.gpu.decoder import FILE, Shape, write
from bench.no_gpu.options import parse
from engine.tools.comparison.differences import difference
from tests.budgets import gpus_with, measured, need_of

_DECODER = Shape(8, 512, 1024, 8, 1024, 4)
#: Of the need: the first GPU's budget, and the second's if there is one.
_SHARES = [(1.2,), (0.6,), (0.25,), (1.2, 0.6), (0.6, 0.6), (0.25, 0.95)]

#: Loads a model with some settings and uses it. Gives it, its answer and its copies in a run.
Use = Callable[..., tuple[engine.Model, Any, int]]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.no_gpu.budgets", description=__doc__)
    parser.add_argument("--decoder", action="store_true", help="a small int4 decoder instead")
    arguments, targets = parse(
        parser, [] if "--decoder" in sys.argv else ["minilm/1x16", "resnet50"]
    )
    print("EMULATED: model, share, overflow: error, copies, MiB sent; then for each device, MiB")
    is_right = True
    with tempfile.TemporaryDirectory() as folder:
        if arguments.decoder:
            write(Path(folder), _DECODER)
            is_right &= _sweep("decoder", partial(_decode, Path(folder, FILE)), 0)
    for target in targets:
        use = partial(_call, target.path, dict(np.load(target.cases[0])))
        is_right &= _sweep(target.name, use, 1e-4)
    return int(not is_right)


def _call(path: Path, feed: dict[str, Any], **settings: Any) -> tuple[engine.Model, Any, int]:
    model = engine.load(path, max_shapes={name: x.shape for name, x in feed.items()}, **settings)
    outputs = [model.run(feed)[0].copy() for _ in range(2)]  # The second run has graphs.
    assert model.executable.code is not None
    return model, outputs[-1], len(model.executable.code.transfers)


def _decode(path: Path, **settings: Any) -> tuple[engine.Model, Any, int]:
    """The second prompt meets the first one's graph."""
    generator = engine.Generator(path, max_shapes={"sequence_length": _DECODER.tokens}, **settings)
    prompts = np.random.default_rng(0).integers(_DECODER.vocabulary, size=(2, _DECODER.tokens))
    tokens = [list(generator.tokens(ids, max_new_tokens=5, temperature=0)) for ids in prompts]
    known = generator.model.executable.compiler.variants.known
    (step,) = (variants[0].program for family, variants in known.items() if family.carrying)
    return generator.model, np.array(tokens), len(step.transfers)  # type: ignore[union-attr]


def _sweep(name: str, use: Use, tolerance: float) -> bool:
    def report(title: str, model: engine.Model, got: Any, copies: int) -> bool:
        error, code = difference(got, wanted), model.executable.code
        assert code is not None
        fetched = (s.constants[f.constant] for s in code.segments for f in s.segment.fetches)
        sent = sum(code.constants[n].array.nbytes for n in fetched)
        print(f"{name} {title}: {error:.1e}, {copies}, {sent / 2**20:.1f}")
        is_right = error <= tolerance
        for device, each in measured(model).items():
            is_right &= each.live <= each.predicted <= 1.1 * each.live
            is_right &= each.reserved <= each.budget
            cells = (f"{kind} {nbytes / 2**20:.2f}" for kind, nbytes in each._asdict().items())
            ratio = each.predicted / each.live if each.live else each.predicted + 1
            print(f"    {device:7} {', '.join(cells)}; predicted over live {ratio:.3f}", flush=True)
        print("    FAILED\n" * (not is_right), end="")
        return is_right

    model, wanted, copies = use(device="cpu")
    results, need = [report("on the CPU", model, wanted, copies)], 0
    for shares in [(0,), *_SHARES]:
        overflow = ["cpu"] if len(shares) == 1 else ["cuda:1"]
        with gpus_with(*(share * need or 1 << 32 for share in shares)):
            model, got, copies = use(device="cuda:0", overflow=overflow, tune=False, threads=2)
            need = need or need_of(model)
            title = f"{shares[0]:.0%} {overflow[0]}" if shares[0] else "with no bound"
            results.append(report(title, model, got, copies))
    return all(results)


if __name__ == "__main__":
    sys.exit(main())
