"""Random operators. Each element is a hash of its position and a key, so all are drawn in parallel.

A node takes a new key each time that it runs. With a seed, each load gives the same series of keys.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from devices.kernel.dtypes import BOOL, F32, F64, I32, I64, U64, DType
from devices.kernel.symbolic import flatten
from engine import ir
from engine.frontends.onnx.ops.standard.math.arithmetic import widen
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.host_functions import SEEDED_KEY
from engine.ir import Dim, Expr, Shape, Value
from engine.ir.tracer import tracer


def _mix(bits: Expr) -> Expr:
    """The output function of SplitMix64."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def _uniform(shape: Sequence[Dim], seed: float | None, dtype: DType) -> Callable[[Shape], Expr]:
    """A draw from [0, 1) for each index: a float64 for that dtype, else a float32."""
    if seed is None:
        (key,) = ir.call_host("random_key", [], [ir.TensorType(U64, ())])
    else:
        series = {"seed": float(seed), "node": str(tracer().site)}
        (key,) = ir.call_host(SEEDED_KEY, [], [ir.TensorType(U64, ())], **series)
    digits, whole, real = (53, I64, F64) if dtype == F64 else (24, I32, F32)

    def draw(i: Shape) -> Expr:
        counter = ir.index(flatten(i, shape) + 1).cast(U64)
        bits = _mix(key[()] + counter * 0x9E3779B97F4A7C15)
        return (bits >> 64 - digits).cast(whole).cast(real) * 2.0**-digits

    return draw


def _random_uniform(
    shape: Sequence[Dim],
    dtype: DType,
    *,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    draw = _uniform(shape, seed, dtype)
    return ir.tabulate(shape, lambda i: (low + (high - low) * draw(i)).cast(dtype))


def _random_normal(
    shape: Sequence[Dim],
    dtype: DType,
    *,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    draw = _uniform([*shape, 2], seed, dtype)

    def box_muller(i: Shape) -> Expr:
        radius = ir.sqrt(-2 * ir.log(1 - draw((*i, 0))))
        return (mean + scale * radius * ir.cos(math.tau * draw((*i, 1)))).cast(dtype)

    return ir.tabulate(shape, box_muller)


def _register(name: str, distribution: Callable[..., Value]) -> None:
    @operator(name)
    def by_shape(*, shape: Sequence[int], dtype: int = 1, **attributes: Any) -> Value:
        return distribution(shape, dtype_of(dtype), **attributes)

    @operator(f"{name}Like")
    def like(x: Value, *, dtype: int = 0, **attributes: Any) -> Value:
        return distribution(x.shape, dtype_of(dtype) if dtype else x.dtype, **attributes)


_register("RandomUniform", _random_uniform)
_register("RandomNormal", _random_normal)


@operator("Bernoulli")
def bernoulli(p: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    draw, result = _uniform(p.shape, seed, p.dtype), dtype_of(dtype) if dtype else p.dtype
    return ir.tabulate(p.shape, lambda i: (draw(i) < widen(p[i])).cast(result))


@operator("Multinomial")
def multinomial(
    logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    if logits.rank != 2:
        raise ir.invalid("its input must have two axes")
    rows, classes = logits.shape
    ir.require(classes > 0, "there are no classes to draw from")
    running = ir.cumulative("add", ir.softmax(ir.widened(logits), 1), 1)
    draw = _uniform([rows, sample_size], seed, logits.dtype)

    def at(i: Shape) -> Expr:
        point = draw(i) * running[i[0], classes - 1]
        passed = ir.fold("add", [classes - 1], lambda r: (running[i[0], r[0]] <= point).cast(I64))
        return passed.cast(dtype_of(dtype))

    return ir.tabulate([rows, sample_size], at)


@operator("Dropout", since=7)
def dropout_for_inference(x: Value, *, ratio: float = 0.5, opset: int) -> list[Value]:
    return [x, ir.full(x.shape, 1, BOOL if opset >= 10 else x.dtype)]


@operator("Dropout", since=12)
def dropout(
    x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int | None = None
) -> list[Value]:
    if training is None or (training.known and not training.array().any()):
        return [x, ir.full(x.shape, True, BOOL)]

    def share(given: Expr, active: Expr) -> Expr:
        refusal = ir.fault(F32, "the ratio must be at least 0 and less than 1")
        return ir.when(active, ir.when((given >= 0) & (given < 1), given, refusal), 0)

    ratio = ir.constant(0.5, F32) if ratio is None else ratio.cast(F32)
    dropped = ir.elementwise(share, ir.reshape(ratio, []), ir.reshape(training, []))
    draw = _uniform(x.shape, seed, F32)
    kept = ir.tabulate(x.shape, lambda i: draw(i) >= dropped[()])
    wide = ir.widened(x)
    return [ir.where(kept, wide / (1 - dropped).cast(wide.dtype), 0).cast(x.dtype), kept]
