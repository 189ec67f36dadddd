"""Operators that make tensors from numbers, and those that check or branch."""

import math
from typing import Any

from devices.kernel.dtypes import BOOL, F64, I64, Array, is_float
from engine import ir
from engine.frontends.aten.ops.pointwise import scalar
from engine.frontends.aten.registry import aten
from engine.ir import Dim, TensorType, Value
from engine.ir.control_flow.branches import Case, fail, if_else


@aten("lift_fresh")
def literal(out: TensorType, array: Array) -> Value:
    return ir.constant(array)


@aten("full full_like new_full fill scalar_tensor")
def full(out: TensorType, *args: Any) -> Value:
    return ir.tabulate(out.shape, lambda _: scalar(args[-1], out.dtype))


@aten("zeros zeros_like new_zeros zero empty empty_like new_empty")
@aten("empty_strided new_empty_strided empty_permuted")
def zeros(out: TensorType, *_: Any) -> Value:
    return ir.full(out.shape, 0, out.dtype)


@aten("ones ones_like new_ones")
def ones(out: TensorType, *_: Any) -> Value:
    return ir.full(out.shape, 1, out.dtype)


@aten("arange")
def arange(out: TensorType, *bounds: Any) -> Value:
    start, _, step = (0, None, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    wide = F64 if is_float(out.dtype) else I64
    if start == 0 and step == 1:
        return ir.arange(out.shape[0], out.dtype)
    return ir.tabulate(
        out.shape, lambda i: scalar(start, wide) + scalar(i[0], wide) * scalar(step, wide)
    )


def _register_window(name: str, *terms: float) -> None:
    @aten(name)
    def window(out: TensorType, count: Dim, periodic: bool = True, *given: float) -> Value:
        def at(i: ir.Shape) -> ir.Expr:
            angle = scalar(i[0], F64) * math.tau / (count - (not periodic))
            weights = (*given, *terms[len(given) :])
            waves = (ir.cos(angle * n) * weight * (-1) ** n for n, weight in enumerate(weights))
            return ir.where(ir.lift(count > 1, BOOL), sum(waves, ir.const(0, F64)), 1)

        return ir.tabulate(out.shape, at)


_register_window("hann_window", 0.5, 0.5)
_register_window("hamming_window", 0.54, 0.46)
_register_window("blackman_window", 0.42, 0.5, 0.08)


@aten("_assert_async")
def assert_tensor(out: None, condition: Value, message: str = "an assertion failed") -> list[Value]:
    def failed() -> list[Value]:
        fail(message)
        return []

    return if_else(condition.cast(BOOL), list, failed)


@aten("_assert_scalar")
def assert_size(out: None, condition: Dim, message: str) -> list[Value]:
    ir.require(condition, message)
    return []


@aten("cond")
def cond(out: TensorType, condition: Value, then: Case, otherwise: Case, *_: Any) -> list[Value]:
    return if_else(condition.cast(BOOL), then, otherwise)
