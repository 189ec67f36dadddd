"""Measures what this processor can do at best: multiply-adds in registers, and reading memory."""

import ctypes
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from devices.cpu.machine import host_features
from devices.device import Ceiling

#: Enough independent sums to keep two multiply-add units with a latency of five cycles busy.
_CHAINS = 12
_TRIPS, _ROUNDS = 1_000_000, 15
#: Far more than any processor's cache.
_STREAMED_BYTES = 1 << 29


@dataclass(frozen=True)
class _Instruction:
    """A multiply-add of vectors with 32-bit lanes. `step` makes %bN of %aN and %x, for sum N."""

    arithmetic: str
    lanes: int
    element: str
    products_per_lane: int
    step: str


@cache
def measure(threads: int) -> Ceiling:
    rates = dict.fromkeys(("fp32", "bf16", "int8"), 0.0)
    for each in _instructions():
        rates[each.arithmetic] = max(rates[each.arithmetic], _rate(each, threads))
    # Narrow numbers can always be multiplied as float32.
    rates = {arithmetic: max(rate, rates["fp32"]) for arithmetic, rate in rates.items()}
    parts = np.array_split(np.ones(_STREAMED_BYTES // 4, np.float32), threads)
    return Ceiling(rates, _STREAMED_BYTES / _fastest(lambda n: parts[n].max(), threads, 5))


def _instructions() -> list[_Instruction]:
    """Those that this processor has."""
    has, found = host_features(), []
    for lanes in (4, 8, 16):
        f32 = f"<{lanes} x float>"
        step = f"%bN = call {f32} @llvm.fmuladd.v{lanes}f32({f32} %x, {f32} %x, {f32} %aN)"
        found.append(_Instruction("fp32", lanes, "float", 1, step))

    def assembly(arithmetic: str, lanes: int, products_per_lane: int, text: str) -> None:
        i32 = f"<{lanes} x i32>"
        registers = "=w,0,w" if has.get("neon") else "=x,0,x,~{xmm15}"
        step = f'%bN = call {i32} asm "{text}", "{registers}"({i32} %aN, {i32} %x)'
        found.append(_Instruction(arithmetic, lanes, "i32", products_per_lane, step))

    for feature, lanes, spare in ("avx2", 8, "%ymm15"), ("avx512bw", 16, "%zmm15"):
        if has.get(feature):
            pairs = f"vpmaddubsw $2, $2, {spare}; vpmaddwd $2, {spare}, {spare}"
            assembly("int8", lanes, 4, f"{pairs}; vpaddd {spare}, $0, $0")
    if has.get("avxvnni"):
        assembly("int8", 8, 4, "{vex} vpdpbusd $2, $2, $0")
    if has.get("avx512vnni"):
        assembly("int8", 16, 4, "vpdpbusd $2, $2, $0")
    if has.get("avx512bf16"):
        assembly("bf16", 16, 2, "vdpbf16ps $2, $2, $0")
    if has.get("dotprod"):
        assembly("int8", 4, 4, "sdot $0.4s, $2.16b, $2.16b")
    if has.get("i8mm"):
        assembly("int8", 4, 8, "smmla $0.4s, $2.16b, $2.16b")
    if has.get("bf16"):
        assembly("bf16", 4, 2, "bfdot $0.4s, $2.8h, $2.8h")
    return found


def _rate(instruction: _Instruction, threads: int) -> float:
    """The operations a second of a loop that does nothing but multiply and add in registers."""
    lanes, chains = instruction.lanes, range(_CHAINS)
    vector = f"<{lanes} x {instruction.element}>"
    lines = [
        f"declare {vector} @llvm.fmuladd.v{lanes}f32({vector}, {vector}, {vector})"
        * (instruction.element == "float"),
        f'define void @spin(ptr %data) "min-legal-vector-width"="{32 * lanes}" {{',
        "entry:",
        f"%x = load volatile {vector}, ptr %data, align 4",
        *(f"%s{n} = load volatile {vector}, ptr %data, align 4" for n in chains),
        "br label %loop",
        "loop:",
        "%trip = phi i64 [0, %entry], [%next, %loop]",
        *(f"%a{n} = phi {vector} [%s{n}, %entry], [%b{n}, %loop]" for n in chains),
        *(instruction.step.replace("N", str(n)) for n in chains),
        "%next = add i64 %trip, 1",
        f"%done = icmp eq i64 %next, {_TRIPS}",
        "br i1 %done, label %exit, label %loop",
        "exit:",
        *(f"store volatile {vector} %b{n}, ptr %data, align 4" for n in chains),
        "ret void }",
    ]
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = host_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), features
    )
    with llvm.create_mcjit_compiler(llvm.parse_assembly("\n".join(lines)), machine) as compiled:
        compiled.finalize_object()
        spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.get_function_address("spin"))
        data = np.zeros((threads, 64), np.float32)
        seconds = _fastest(lambda thread: spin(data[thread].ctypes.data), threads)
    return 2 * lanes * instruction.products_per_lane * _CHAINS * _TRIPS * threads / seconds


def _fastest(work: Callable[[int], object], threads: int, rounds: int = _ROUNDS) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return min(timeit.Timer(lambda: list(pool.map(work, range(threads)))).repeat(rounds, 1))
