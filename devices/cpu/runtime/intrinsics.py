"""What the native routines need below numba: raw memory, atomics, calls by address, modes."""

import inspect
import platform
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import njit, types
from numba.core.cgutils import alloca_once, get_or_insert_function
from numba.extending import intrinsic

from devices.cpu.runtime.layout import MXCSR_KEEPING

_WORD, _HALF, _VOID = ir.IntType(64), ir.IntType(32), ir.VoidType()
_X86 = platform.machine().lower() in ("x86_64", "amd64")
#: MXCSR or FPCR as kernels expect it, whatever a library has set: round to nearest, keep denormals.
FLOAT_MODE = MXCSR_KEEPING if _X86 else 0

Routine = Callable[..., int]


def native(function: Callable[..., Any]) -> Routine:
    """Compiles a function of int64s. With a signature, constant arguments make no more copies."""
    words = (types.int64,) * len(inspect.signature(function).parameters)
    bare = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Routine, njit(words, error_model="numpy", **bare)(function))


def _primitive(emit: Callable[..., Any]) -> Routine:
    """An intrinsic from int64s to an int64, given the function that writes its IR."""

    def typer(_: Any, *given: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            words = [builder.extract_value(packed[0], n) for n in range(len(given))]
            made = emit(builder, *words)
            return made if getattr(made, "type", None) == _WORD else _WORD(0)

        return types.int64(types.StarArgTuple([types.int64] * len(given))), codegen

    return cast(Routine, intrinsic(typer))


def _at(builder: Any, address: Any, type: Any = _WORD) -> Any:
    return builder.inttoptr(address, type.as_pointer())


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, signature, name), arguments)


def c_function(name: str) -> Routine:
    """A function of the C library or of Python whose arguments and result fit in words."""
    return _primitive(lambda builder, *words: _call(builder, name, _WORD, *words))


peek = _primitive(lambda builder, at: builder.load(_at(builder, at)))
peek_byte = _primitive(lambda b, at: b.zext(b.load(_at(b, at, ir.IntType(8))), _WORD))
poke = _primitive(lambda builder, at, value: builder.store(value, _at(builder, at)))
atomic_load = _primitive(lambda builder, at: builder.load_atomic(_at(builder, at), "seq_cst", 8))
atomic_store = _primitive(lambda b, at, value: b.store_atomic(value, _at(b, at), "release", 8))
atomic_add = _primitive(lambda b, at, value: b.atomic_rmw("add", _at(b, at), value, "seq_cst"))
fence = _primitive(lambda builder, _: builder.fence("seq_cst"))


@_primitive
def compare_and_swap(builder: Any, at: Any, old: Any, new: Any) -> Any:
    outcome = builder.cmpxchg(_at(builder, at), old, new, "seq_cst")
    return builder.zext(builder.extract_value(outcome, 1), _WORD)


@_primitive
def call(builder: Any, address: Any, *words: Any) -> Any:
    return builder.call(_at(builder, address, ir.FunctionType(_VOID, [_WORD] * len(words))), words)


@_primitive
def pause(builder: Any, _: Any) -> Any:
    if _X86:
        return _call(builder, "llvm.x86.sse2.pause", _VOID)
    return _call(builder, "llvm.aarch64.isb", _VOID, _HALF(15))  # `yield` takes no time on most.


@_primitive
def exchange_float_mode(builder: Any, mode: Any) -> Any:
    """Sets the floating-point mode, and gives the old one."""
    if not _X86:
        old = _call(builder, "llvm.aarch64.get.fpcr", _WORD)
        _call(builder, "llvm.aarch64.set.fpcr", _VOID, mode)
        return old
    place = alloca_once(builder, _HALF)
    address = builder.bitcast(place, ir.IntType(8).as_pointer())
    _call(builder, "llvm.x86.sse.stmxcsr", _VOID, address)
    old = builder.zext(builder.load(place), _WORD)
    builder.store(builder.trunc(mode, _HALF), place)
    _call(builder, "llvm.x86.sse.ldmxcsr", _VOID, address)
    return old
