"""What this machine can do at best, and so the least time that a model could take on it."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

import engine
from devices.kernel.kernels import Conv, MatMul

#: Enough independent sums to keep two multiply-add units with a latency of five cycles busy.
_CHAINS = 12
_TRIPS, _ROUNDS = 5_000_000, 15
#: Far more than any processor's cache.
_STREAMED_BYTES = 1 << 30


@dataclass(frozen=True)
class Ceiling:
    flops_per_second: float
    bytes_per_second: float

    def floor(self, flops: int, weight_bytes: int) -> float:
        """The seconds that the arithmetic takes, or reading each weight once, if that is more."""
        return max(flops / self.flops_per_second, weight_bytes / self.bytes_per_second)


def measure(threads: int) -> Ceiling:
    rates = [_arithmetic(lanes, threads) for lanes in (4, 8, 16)]
    parts = np.array_split(np.ones(_STREAMED_BYTES // 4, np.float32), threads)
    return Ceiling(max(rates), _STREAMED_BYTES / _fastest(lambda n: parts[n].max(), threads))


def work_of(case: Path) -> tuple[int, int]:
    """The operations in a call's products, and the bytes of their weights."""
    model = engine.load(case.with_name("model.onnx"), device="cpu")
    profiler = engine.Profiler(model)
    profiler.run(dict(np.load(case)))
    products = ("matmul", "conv", "attention")
    flops = sum(each.flops for each in profiler.operations if each.kind in products)
    code, weights = model.executable.code, set()
    for placed in code.segments:
        for launch in placed.segment.launches:
            body = launch.kernel.body
            if isinstance(body, MatMul | Conv):
                ref = launch.buffers[body.w if isinstance(body, Conv) else body.b.slot]
                weights |= {placed.constants[ref.index]} if ref.space == "constant" else set()
    return flops, sum(code.constants[number].array.nbytes for number in weights)


def _arithmetic(lanes: int, threads: int) -> float:
    """The rate of a loop that does nothing but multiply and add in registers."""
    vector, chains = f"<{lanes} x float>", range(_CHAINS)
    lines = [
        f"declare {vector} @llvm.fmuladd.v{lanes}f32({vector}, {vector}, {vector})",
        f'define void @spin(ptr %data) "min-legal-vector-width"="{32 * lanes}" {{',
        "entry:",
        *(f"%s{n} = load volatile {vector}, ptr %data, align 4" for n in (*chains, "x")),
        "br label %loop",
        "loop:",
        "%trip = phi i64 [0, %entry], [%next, %loop]",
        *(f"%a{n} = phi {vector} [%s{n}, %entry], [%b{n}, %loop]" for n in chains),
        *(
            f"%b{n} = call {vector} @llvm.fmuladd.v{lanes}f32"
            f"({vector} %sx, {vector} %sx, {vector} %a{n})"
            for n in chains
        ),
        "%next = add i64 %trip, 1",
        f"%done = icmp eq i64 %next, {_TRIPS}",
        "br i1 %done, label %exit, label %loop",
        "exit:",
        *(f"store volatile {vector} %b{n}, ptr %data, align 4" for n in chains),
        "ret void }",
    ]
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), features
    )
    with llvm.create_mcjit_compiler(llvm.parse_assembly("\n".join(lines)), machine) as compiled:
        compiled.finalize_object()
        spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.get_function_address("spin"))
        data = np.zeros((threads, 64), np.float32)
        seconds = _fastest(lambda thread: spin(data[thread].ctypes.data), threads)
    return 2 * lanes * _CHAINS * _TRIPS * threads / seconds


def _fastest(work: Callable[[int], object], threads: int) -> float:
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)
