"""Fits a product to cuBLASLt: its operands to strided matrices, and its stores to an epilogue.

A kind is a type of mma.cuh, or None for true float32.
"""

from dataclasses import replace
from typing import NamedTuple

from devices.cuda.codegen.code import GemmStep, Matrix
from devices.cuda.codegen.elementwise.loops import loops
from devices.cuda.codegen.gemm.problem import Sums
from devices.cuda.codegen.halves import DTYPES, as_stored, loaded, unrounded
from devices.cuda.codegen.module import Module, count, position_of
from devices.kernel.dtypes import F32
from devices.kernel.expr import Expr, const, result
from devices.kernel.kernels import Counters, Loops, Store
from devices.kernel.symbolic import Dim, Sym, nonnegative, stride_of, substitute

# Some of the library's kernels put the batch in a grid dimension that goes no higher.
_MOST_BATCHES = 65535
_PRECISIONS = {None: "fp32", "TF32": "tf32", "F16": "fp16", "BF16": "tf32"}


class _Strided(NamedTuple):
    """Matrices with rows of `length` contiguous elements, from element `start` of a buffer on."""

    start: Dim
    lead: Dim
    stride: Dim
    length: Dim

    def in_slot(self, module: Module, slot: int) -> Matrix:
        return Matrix(module.pointer(slot, self.start), self.lead, self.stride)


class _Operands(NamedTuple):
    """`half` is the kind that both are stored in, or None for float32."""

    a: _Strided
    b: _Strided
    slots: tuple[int, int]
    transposed: bool
    half: str | None


class _Destination(NamedTuple):
    """The store whose memory the library can write, and the float32 that it is to hold."""

    store: Store
    matrix: _Strided
    value: Expr
    half: str | None


def library_condition(product: Sums, kind: str | None) -> Dim:
    """The condition on the sizes under which cuBLASLt can read both operands."""
    operands = _operands(product, kind)
    if operands is None:
        return 0
    usable: Dim = 1 * (count(product.depth) > 0) * (count(product.batch) <= _MOST_BATCHES)
    for matrix in (operands.a, operands.b):
        usable = usable * (matrix.lead >= matrix.length) * (matrix.stride >= 0)
    return usable


def fuses_epilogue(module: Module, product: Sums, kind: str | None) -> bool:
    return _in_one_call(module, product, kind) is not None


def by_library(module: Module, product: Sums, kind: str | None) -> None:
    """One call, and then one map unless the library's own epilogues can do the stores."""
    if (step := _in_one_call(module, product, kind)) is not None:
        module.run(step)
        return
    operands = _operands(product, kind)
    assert operands is not None
    out = _destination(product, operands.half) or _scratch(module, product)
    module.run(_call(module, product, kind, operands, out))
    total = loaded(out.store.slot, out.store.offset, out.half)
    # A plain copy of the result to where it already lies is done.
    done = [out.store] * (out.value == result(F32))
    remaining = replace(product, stores=tuple(s for s in product.stores if s not in done))
    loops(module, Loops(product.counters, remaining.stores_of(total)))


def _call(
    module: Module, product: Sums, kind: str | None, operands: _Operands, out: _Destination
) -> GemmStep:
    return GemmStep(
        1,
        (count(product.batch), count(product.rows), product.column.extent, count(product.depth)),
        operands.a.in_slot(module, operands.slots[0]),
        operands.b.in_slot(module, operands.slots[1]),
        operands.transposed,
        out.matrix.in_slot(module, out.store.slot),
        _PRECISIONS[kind],
        DTYPES[operands.half] if operands.half else "float32",
        DTYPES[out.half] if out.half else "float32",
    )


def _operands(product: Sums, kind: str | None) -> _Operands | None:
    left, right = (as_stored(operand.value) for operand in (product.a, product.b))
    if not left or not right or left[0] != right[0] or left[0] not in (None, kind):
        return None
    (half, x), (_, w) = left, right
    batch, column, depth = product.batch, (product.column,), product.depth
    a = _strided(x.dims[0], batch, product.rows, depth)
    plain = _strided(w.dims[0], batch, depth, column)
    b = plain or _strided(w.dims[0], batch, column, depth)
    return _Operands(a, b, (x.attr, w.attr), plain is None, half) if a and b else None


def _destination(product: Sums, half: str | None) -> _Destination | None:
    """A store that is a plain matrix, of float32 or of the operands' type."""
    rows, length = count(product.rows), product.column.extent
    for store in product.stores:
        out = _strided(store.offset, product.batch, product.rows, (product.column,))
        own, value = unrounded(store.value) or (None, store.value)
        if out and value.dtype == F32 and own in (None, half) and nonnegative(out.lead - length):
            apart = count(product.batch) == 1 or nonnegative(out.stride - rows * out.lead)
            if apart:
                return _Destination(store, out, value, own)
    return None


def _scratch(module: Module, product: Sums) -> _Destination:
    rows, length = count(product.rows), product.column.extent
    slot = module.temporary(F32, count(product.counters))
    store = Store(slot, position_of(product.counters), result(F32))
    return _Destination(store, _Strided(0, length, rows * length, length), store.value, None)


def _in_one_call(module: Module, product: Sums, kind: str | None) -> GemmStep | None:
    """The call with the one store's bias, residual and ReLU, if that is all that it has."""
    operands = _operands(product, kind)
    assert operands is not None
    out = _destination(product, operands.half)
    if out is None or len(product.stores) != 1:
        return None
    step, value, zero = _call(module, product, kind, operands, out), out.value, const(0, F32)
    if value == result(F32):
        return step
    if count(product.batch) != 1:
        return None
    # The library's ReLU is not promised to keep NaN, so true fp32 does without it.
    if value.op == "max" and zero in value.args and kind is not None:
        value, step = value.args[value.args[0] == zero], replace(step, relu=True)
    addends = _addends(value)
    if addends.count(result(F32)) != 1:
        return None
    for addend in addends:
        if addend.op == "result":
            continue
        stored = as_stored(addend)
        if stored is None or stored[0] != out.half:
            return None
        found = _strided(stored[1].dims[0], product.batch, product.rows, (product.column,))
        if found is None:
            return None
        pointer = module.pointer(stored[1].attr, found.start)
        if step.bias is None and (found.lead == 0 or count(product.rows) == 1):
            step = replace(step, bias=pointer)
        elif step.residual is None and found.lead == out.matrix.lead:
            step = replace(step, residual=pointer)
        else:
            return None
    return step


def _addends(value: Expr, levels: int = 2) -> list[Expr]:
    if value.op != "add" or levels == 0:
        return [value]
    return [addend for arg in value.args for addend in _addends(arg, levels - 1)]


def _strided(offset: Dim, batch: Counters, rows: Counters, along: Counters) -> _Strided | None:
    start = substitute(offset, dict.fromkeys((*batch, *rows, *along), 0))
    length = count(along)
    lead, stride = _joint_stride(offset, rows, length), _joint_stride(offset, batch, 0)
    if _varies(start) or _joint_stride(offset, along, 1) != 1 or lead is None or stride is None:
        return None
    return _Strided(start, lead, stride, length)


def _joint_stride(offset: Dim, counters: Counters, default: Dim) -> Dim | None:
    """The stride of the counters taken as one, if they have one; `default` if they never move."""
    moving = [counter for counter in counters if counter.extent != 1]
    if not moving:
        return default
    stride = stride_of(offset, moving[-1])
    if stride is None or _varies(stride):
        return None
    for n, counter in enumerate(moving[:-1]):
        if stride_of(offset, counter) != stride * count(tuple(moving[n + 1 :])):
            return None
    return stride


def _varies(x: Dim) -> bool:
    return isinstance(x, Sym) and x.varies
