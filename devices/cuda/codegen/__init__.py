"""Turns a kernel into CUDA C, and into the launches and library products that carry it out."""

from functools import lru_cache

from devices.cuda.codegen.attention.algorithms import attention
from devices.cuda.codegen.code import FAULT, PLAIN, SCRATCH, Candidate, Code, KernelCall, Unit
from devices.cuda.codegen.elementwise.loops import loops
from devices.cuda.codegen.elementwise.scan import scan
from devices.cuda.codegen.elementwise.scatter import scatter
from devices.cuda.codegen.elementwise.sort import sort
from devices.cuda.codegen.gemm.algorithms import multiply
from devices.cuda.codegen.module import Module
from devices.kernel.kernels import Attention, Kernel, Loops, Product, Scan, Scatter, Sort

__all__ = ["FAULT", "PLAIN", "SCRATCH", "Candidate", "Code", "KernelCall", "Unit", "generate"]


@lru_cache(maxsize=2048)
def generate(kernel: Kernel, precision: str, arch: int) -> Code:
    module = Module(kernel, precision, arch)
    match kernel.body:
        case Loops() as body:
            loops(module, body)
        case Product() as body:
            multiply(module, body)
        case Attention() as body:
            attention(module, body)
        case Scan() as body:
            scan(module, body)
        case Sort() as body:
            sort(module, body)
        case Scatter() as body:
            scatter(module, body)
    return module.code()
