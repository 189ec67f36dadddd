"""Compiles a routine with numba, and extracts LLVM IR that runs without numba."""

from importlib import import_module
from typing import Any

import llvmlite.binding as llvm

#: Importing a routine's module compiles it.
_MODULES = {"run": "runner", "work": "workers", "sort": "sort"}

# numba's own wrappers report exceptions through its run-time library. These routines raise none.
_ENTRY = """
declare i32 @routine(ptr, ptr, {words})
define i64 @{name}({words}) {{
  %result = alloca i64
  %exception = alloca ptr
  call i32 @routine(ptr %result, ptr %exception, {words})
  %value = load i64, ptr %result
  ret i64 %value
}}
"""


def routine_source(name: str) -> str:
    dispatcher: Any = getattr(import_module(f"devices.cpu.runtime.{_MODULES[name]}"), name)
    (compiled,) = dispatcher.overloads.values()
    count = len(compiled.signature.args)
    context = llvm.create_context()
    module = llvm.parse_assembly(compiled.library.get_llvm_str(), context)
    module.get_function(compiled.fndesc.mangled_name).name = "routine"
    words = ", ".join(f"i64 %word{n}" for n in range(count))
    module.link_in(llvm.parse_assembly(_ENTRY.format(name=name, words=words), context))
    for defined in (*module.functions, *module.global_variables):
        if not defined.is_declaration and defined.name != name:
            defined.linkage = "internal"
    return str(module)
