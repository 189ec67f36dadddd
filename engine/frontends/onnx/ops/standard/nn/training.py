"""Losses, and the optimisers of the preview training domain."""

from collections.abc import Callable, Sequence
from typing import Any

from devices.kernel.dtypes import I64
from engine import ir
from engine.frontends.common.reductions import log_softmax
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Shape, Value

_TRAINING = "ai.onnx.preview.training"
_Step = Callable[..., list[Value]]


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    if reduction not in ("none", "sum", "mean"):
        raise ir.invalid(f"the reduction must be none, sum or mean, not {reduction!r}")
    ir.require_shape(target, ir.replaced(x.shape, ir.axis_of(1, x.rank)), "the target")
    if weight is not None:
        ir.require_same(weight.size, x.shape[1], "the counts of weights and classes")
    scores = ir.widened(x)

    def weighted(term: Callable[[Shape, Expr], Expr]) -> Value:
        def at(i: Shape) -> Expr:
            label = target[i].cast(I64)
            value = term(i, label)
            value = value if weight is None else value * weight[label].cast(value.dtype)
            if ignore_index is None:
                return value
            return ir.when(ir.not_equal(label, ignore_index), value, 0)

        terms = ir.tabulate(target.shape, at)
        return terms if reduction == "none" else ir.reduce("add", terms, range(terms.rank))

    loss = weighted(lambda i, label: -scores[(i[0], label, *i[1:])])
    if reduction == "mean":
        loss /= weighted(lambda i, label: ir.const(1, scores.dtype))
    return loss.cast(x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(x: Value, *targets: Value, **attributes: Any) -> list[Value]:
    logs = log_softmax(ir.widened(x), 1)
    loss = negative_log_likelihood(logs, *targets, **attributes)
    return [loss.cast(x.dtype), logs.cast(x.dtype)]


def _update_each(
    step: _Step, inputs: Sequence[Value], kinds: int, norm_coefficient: float = 0.0
) -> list[Value]:
    """The rate and the count of updates come first. The other inputs and the outputs are grouped
    by kind: all parameters, then all gradients, and so on."""
    rate, count, *tensors = inputs
    if not tensors or len(tensors) % kinds:
        raise ir.invalid(f"it needs {kinds} tensors for each parameter, and has {len(tensors)}")
    parameters, updated = len(tensors) // kinds, []
    for n in range(parameters):
        x, gradient, *states = tensors[n::parameters]
        regularised = gradient + norm_coefficient * x
        updated.append(step(rate.cast(x.dtype), count.cast(x.dtype), x, regularised, *states))
    return [value for kind in zip(*updated) for value in kind]


@operator("Adagrad", domain=_TRAINING)
def adagrad(
    *inputs: Value, decay_factor: float = 0.0, epsilon: float = 1e-6, **shared: float
) -> list[Value]:
    def step(r: Value, t: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        squares += gradient * gradient
        return [x - r / (1 + t * decay_factor) * gradient / (ir.sqrt(squares) + epsilon), squares]

    return _update_each(step, inputs, 3, **shared)


@operator("Momentum", domain=_TRAINING)
def momentum(*inputs: Value, alpha: float, beta: float, mode: str, **shared: float) -> list[Value]:
    def step(r: Value, t: Value, x: Value, gradient: Value, velocity: Value) -> list[Value]:
        velocity = alpha * velocity + ir.where(t > 0, beta * gradient, gradient)
        return [x - r * (gradient + alpha * velocity if mode == "nesterov" else velocity), velocity]

    if mode not in ("standard", "nesterov"):
        raise ir.invalid(f"the mode must be standard or nesterov, not {mode!r}")
    return _update_each(step, inputs, 3, **shared)


@operator("Adam", domain=_TRAINING)
def adam(
    *inputs: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient_post: float = 0.0,
    **shared: float,
) -> list[Value]:
    def unbiased(r: Expr, t: Expr) -> Expr:
        first, second = (1 - ir.power(ir.const(decay, t.dtype), t) for decay in (alpha, beta))
        return ir.where(t > 0, r * ir.sqrt(second) / first, r)

    def step(
        r: Value, t: Value, x: Value, gradient: Value, mean: Value, squares: Value
    ) -> list[Value]:
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        x -= ir.elementwise(unbiased, r, t) * mean / (ir.sqrt(squares) + epsilon)
        return [(1 - norm_coefficient_post) * x, mean, squares]

    return _update_each(step, inputs, 4, **shared)
