"""Fits a product to cuBLASLt: its operands to strided matrices, and its stores to an epilogue."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from devices.cuda.codegen.code import GemmStep, Matrix
from devices.cuda.codegen.loops import loops
from devices.cuda.codegen.module import Module, count
from devices.kernel.dtypes import F32
from devices.kernel.expr import Expr, Rewriter, const, load, result
from devices.kernel.kernels import Counters, Loops, Store, rewrite
from devices.kernel.symbolic import Dim, Sym, flatten, nonnegative, stride_of, substitute

# Some of the library's kernels put the batch in a grid dimension that goes no higher.
_MOST_BATCHES = 65535


@dataclass(frozen=True)
class Sums:
    """For each batch, row and column, `result` is the sum of `a * b` over `depth`."""

    batch: Counters
    rows: Counters
    column: Sym
    depth: Counters
    a: Expr
    b: Expr
    stores: tuple[Store, ...]

    @property
    def counters(self) -> Counters:
        return (*self.batch, *self.rows, self.column)

    def stores_of(self, value: Expr) -> tuple[Store, ...]:
        """The stores, with `value` for `result`."""
        return rewrite(self.stores, Rewriter(change=lambda e: value if e.op == "result" else e))


class _Strided(NamedTuple):
    """Matrices with rows of `length` contiguous elements, from element `start` of a buffer on."""

    start: Dim
    lead: Dim
    stride: Dim
    length: Dim

    def in_slot(self, module: Module, slot: int) -> Matrix:
        return Matrix(module.pointer(slot, self.start), self.lead, self.stride)


def library_condition(product: Sums) -> Dim:
    """The condition on the sizes under which cuBLASLt can read both operands."""
    operands = _operands(product)
    if operands is None:
        return 0
    usable: Dim = 1 * (count(product.depth) > 0) * (count(product.batch) <= _MOST_BATCHES)
    for matrix in operands[:2]:
        usable = usable * (matrix.lead >= matrix.length) * (matrix.stride >= 0)
    return usable


def by_library(module: Module, product: Sums, enabled: Dim) -> None:
    """One call, and then one map unless the library's own epilogues can do the stores."""
    operands = _operands(product)
    assert operands is not None
    a, b, transposed = operands
    slot, offset, out = _destination(module, product, enabled)
    step = GemmStep(
        enabled,
        (count(product.batch), count(product.rows), product.column.extent, count(product.depth)),
        a.in_slot(module, product.a.attr),
        b.in_slot(module, product.b.attr),
        transposed,
        out.in_slot(module, slot),
        module.precision,
    )
    if [store.slot for store in product.stores] == [slot]:
        fused = _with_epilogue(module, product, step, out)
        if fused is not None:
            module.run(fused, enabled)
            return
    module.run(step, enabled)
    stores = product.stores_of(load(slot, F32, offset))
    # A plain copy of the result to where it already lies is done.
    remaining = tuple(s for s in stores if s != Store(slot, offset, load(slot, F32, offset)))
    loops(module, Loops(product.counters, remaining), enabled)


def _operands(product: Sums) -> tuple[_Strided, _Strided, bool] | None:
    if any(each.op != "load" or each.dtype != F32 for each in (product.a, product.b)):
        return None
    batch, column, depth = product.batch, (product.column,), product.depth
    a = _strided(product.a.dims[0], batch, product.rows, depth)
    plain = _strided(product.b.dims[0], batch, depth, column)
    b = plain or _strided(product.b.dims[0], batch, column, depth)
    return (a, b, plain is None) if a and b else None


def _destination(module: Module, product: Sums, enabled: Dim) -> tuple[int, Dim, _Strided]:
    """Where the library writes: the place of a store if that is a plain matrix, else scratch."""
    rows, length = count(product.rows), product.column.extent
    for store in product.stores:
        out = _strided(store.offset, product.batch, product.rows, (product.column,))
        if out and store.value.dtype == F32 and nonnegative(out.lead - length):
            apart = count(product.batch) == 1 or nonnegative(out.stride - rows * out.lead)
            if apart:
                return store.slot, store.offset, out
    slot = module.temporary(F32, count(product.counters) * enabled)
    offset = flatten(product.counters, [counter.extent for counter in product.counters])
    return slot, offset, _Strided(0, length, rows * length, length)


def _with_epilogue(module: Module, product: Sums, step: GemmStep, out: _Strided) -> GemmStep | None:
    """The step with the one store's bias, residual and ReLU, if that is all that it has."""
    value, zero = product.stores[0].value, const(0, F32)
    if value == result(F32):
        return step
    if count(product.batch) != 1:
        return None
    # The library's ReLU is not promised to keep NaN, so true fp32 does without it.
    if value.op == "max" and zero in value.args and module.precision != "fp32":
        value, step = value.args[value.args[0] == zero], replace(step, relu=True)
    addends = _addends(value)
    if addends.count(result(F32)) != 1:
        return None
    for addend in addends:
        if addend.op == "result":
            continue
        if addend.op != "load":
            return None
        found = _strided(addend.dims[0], product.batch, product.rows, (product.column,))
        if found is None:
            return None
        pointer = module.pointer(addend.attr, found.start)
        if step.bias is None and (found.lead == 0 or count(product.rows) == 1):
            step = replace(step, bias=pointer)
        elif step.residual is None and found.lead == out.lead:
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
