"""Generates LLVM IR for kernels. Each kind of body has one `Generator`."""

from functools import lru_cache

from devices.cpu.codegen.attention import AttentionGenerator
from devices.cpu.codegen.generator import Generator
from devices.cpu.codegen.loops import LoopsGenerator
from devices.cpu.codegen.ordered import ScanGenerator, ScatterGenerator, SortGenerator
from devices.cpu.codegen.products import ProductGenerator
from devices.cpu.codegen.winograd import WinogradGenerator, scheme_for
from devices.cpu.machine import Machine
from devices.kernel import kernels as kinds

_GENERATORS: dict[type, type[Generator]] = {
    kinds.Loops: LoopsGenerator,
    kinds.MatMul: ProductGenerator,
    kinds.Conv: ProductGenerator,
    kinds.Attention: AttentionGenerator,
    kinds.Scan: ScanGenerator,
    kinds.Sort: SortGenerator,
    kinds.Scatter: ScatterGenerator,
}


@lru_cache(maxsize=1024)
def generator_for(kernel: kinds.Kernel, machine: Machine) -> Generator:
    if scheme_for(kernel, machine):
        return WinogradGenerator(kernel, machine)
    return _GENERATORS[type(kernel.body)](kernel, machine)
