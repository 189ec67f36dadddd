"""Checks the engine's answers against PyTorch's, and times it beside PyTorch eager."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import engine
from bench.gpu.models import Case, Feed, caller, place, repeated
from bench.gpu.timing import PRECISIONS, batches, milliseconds
from devices import get_device
from devices.cache import DiskCache
from memory import NaiveAllocator

# The greatest error allowed, as a share of the greatest value of an output.
_TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2}


def against_eager(name: str, folder: Path, emulated: bool, deadline: float) -> None:
    case, path = Case(name, small=emulated), folder / f"{name}.onnx"
    case.export(path)
    place(case, "fp32", emulated)
    wanted = {
        batch: [output.cpu().numpy() for output in caller(case, case, batch)()]
        for batch in batches(emulated)
    }
    wrong = []
    for precision in PRECISIONS:
        model = engine.load(path, device="cuda:0", precision=precision)
        place(case, precision, emulated)
        for batch in batches(emulated):
            if time.monotonic() > deadline:
                raise TimeoutError("out of time")
            feed = _on_gpu(case.feed(batch), folder, emulated)
            calls = _engine_caller(model, feed, case), caller(case, case, batch)
            ours, eager = (milliseconds(call, case.steps) for call in calls)
            error = np.max(
                [
                    np.abs(got.numpy() - want).max() / np.abs(want).max()
                    for got, want in zip(model.run(feed), wanted[batch], strict=True)
                ]
            )
            print(
                f"  {name:10} {precision} batch {batch:2}  engine {ours:8.3f}  eager {eager:8.3f}"
                f"  speed-up {eager / ours:5.2f}  error {error:.1e}"
            )
            if not error <= _TOLERANCE[precision]:
                wrong.append(f"{precision} at batch {batch}")
    assert not wrong, f"wrong answers in {', '.join(wrong)}"


def _engine_caller(model: engine.Model, feed: dict[str, Any], case: Case) -> Callable[[], Any]:
    return repeated(lambda inputs: model.run(dict(zip(feed, inputs))), list(feed.values()), case)


def _on_gpu(feed: Feed, folder: Path, emulated: bool) -> dict[str, Any]:
    if not emulated:
        return {name: tensor.cuda() for name, tensor in feed.items()}
    device = get_device("cuda:0")
    allocator = NaiveAllocator(device.memory)
    context = device.open(device.target("fp32"), allocator, DiskCache(folder), None)
    return {name: context.receive(tensor.numpy()) for name, tensor in feed.items()}
