"""Turns a kernel into CUDA C, and into the launches and library products that carry it out."""

from functools import lru_cache

from devices.cuda.codegen.attention import attention
from devices.cuda.codegen.code import FAULT, PLAIN, SCRATCH, Candidate, Code, KernelCall, Unit
from devices.cuda.codegen.loops import loops
from devices.cuda.codegen.module import Module
from devices.cuda.codegen.ordered import scan, scatter, sort
from devices.cuda.codegen.products import multiply
from devices.kernel.kernels import (
    Attention,
    Kernel,
    Loops,
    Product,
    Scan,
    Scatter,
    Sort,
)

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
