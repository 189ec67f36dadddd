"""Checks the engine's answers against PyTorch's, and times it beside eager mode and torch.compile.

PyTorch is imported by the process that races, so that its absence fails nothing else.
"""

import traceback
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import engine
from bench.gpu.exchange import on_gpu
from bench.gpu.timing import Setting, fully_tuned, milliseconds
from devices.cache import DiskCache
from devices.cuda.target import CudaTarget
from engine.tools.comparison.differences import difference

# The greatest error allowed, as a share of the greatest value of an output.
_TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2}


class Entry(NamedTuple):
    name: str
    precision: str
    setting: Setting

    def __str__(self) -> str:
        return f"{self.name} in {self.precision}"


def prepare(entry: Entry) -> None:
    """Does all that is not timed, so that several processes may do it at once."""
    _race_of(entry)


def speed_up(entry: Entry, batch: int) -> float:
    """torch.compile's time over ours."""
    return _race_of(entry).run(batch)


class _Race:
    def __init__(self, entry: Entry) -> None:
        from bench.gpu.models import Case, caller, place

        self._entry = name, precision, setting = entry
        self._case = case = Case(name, small=setting.emulated)
        self._path = setting.folder / f"{name}-{precision}.onnx"
        case.export(self._path)
        place(case, "fp32", setting.emulated)
        self._wanted = {
            batch: [output.cpu().numpy() for output in caller(case, case, batch)()]
            for batch in setting.batches
        }
        place(case, precision, setting.emulated)
        self._compile_candidates()
        self._compiled: Callable[..., Any] | None = None
        try:
            self._compiled = self._torch_compile()
        except Exception:  # The times of the engine and of eager mode are still worth having.
            print(f"torch.compile failed on {entry}\n{traceback.format_exc()}")

    def run(self, batch: int) -> float:
        from bench.gpu.models import caller, repeated

        case, (_, precision, setting) = self._case, self._entry
        feed = {
            name: on_gpu(tensor.numpy()) if setting.emulated else tensor.cuda()
            for name, tensor in case.feed(batch).items()
        }

        def loaded() -> engine.Model:
            model = engine.load(self._path, config=setting.config, precision=precision)
            model.run(feed)
            return model

        model = fully_tuned(loaded)
        call = repeated(lambda inputs: model.run(dict(zip(feed, inputs))), [*feed.values()], case)
        ours = milliseconds(call, case.steps)
        error = difference([got.numpy() for got in model.run(feed)], self._wanted[batch])
        eager = milliseconds(caller(case, case, batch), case.steps)
        print(f"  engine {ours:.3f} ms, with an error of {error:.1e}; eager {eager:.3f} ms")
        assert self._compiled is not None, "torch.compile failed"
        compiled = milliseconds(caller(self._compiled, case, batch), case.steps)
        print(f"  torch.compile {compiled:.3f} ms, which is {compiled / ours:.2f} times ours")
        assert error <= _TOLERANCE[precision], "wrong answers"
        return compiled / ours

    def _compile_candidates(self) -> None:
        """Tuning would take the kernels one by one, and leave most cores idle."""
        _, precision, setting = self._entry
        config = setting.config
        executable = engine.compile(self._path, config=config, precision=precision)
        target, code = executable.target(config.device), executable.code
        assert isinstance(target, CudaTarget) and code is not None
        segments = [placed.segment for placed in code.segments if placed.device == config.device]
        kernels = {launch.kernel for segment in segments for launch in segment.launches}
        units = [unit for kernel in kernels for unit in target.code(kernel).units]
        target.compile_units(units, DiskCache(config.cache_dir, config.cache_limit))

    def _torch_compile(self) -> Callable[..., Any]:
        import torch

        from bench.gpu.models import caller

        case, setting = self._case, self._entry.setting
        if setting.emulated:
            function = torch.compile(case, backend="eager", dynamic=case.decodes)
        elif case.decodes:  # CUDA graphs would be recorded again for each length.
            function = torch.compile(case, dynamic=True)
        else:
            function = torch.compile(case, mode="reduce-overhead", dynamic=False)
        for batch in setting.batches:
            call = caller(function, case, batch)
            call(), call()  # A decoder's second call has a cache of its own making.
        return function


_race_of = cache(_Race)
