"""Has numba compile a routine, and takes its LLVM IR, which needs nothing of numba to run."""

import inspect
from collections.abc import Callable

import llvmlite.binding as llvm
from numba import cfunc, types

from devices.cpu.runtime.runner import run
from devices.cpu.runtime.sort import sort
from devices.cpu.runtime.workers import work

_ROUTINES: dict[str, Callable[..., int]] = {"run": run, "work": work, "sort": sort}


def routine_source(name: str) -> str:
    routine = _ROUTINES[name]
    signature = types.int64(*[types.int64] * len(inspect.signature(routine).parameters))
    compiled = cfunc(signature, error_model="numpy", _nrt=False)(routine)
    module = llvm.parse_assembly(compiled.inspect_llvm(), llvm.create_context())
    for defined in (*module.functions, *module.global_variables):
        if defined.name == compiled.native_name:
            defined.name = name
        elif not defined.is_declaration:
            defined.linkage = "internal"
    return str(module)
