"""Operators that cut a tensor, or pad it."""

from collections.abc import Sequence

from devices.kernel.dtypes import F32, I64, STRING
from devices.kernel.symbolic import estimate, symbols_of
from engine import ir
from engine.frontends.onnx.ops.standard.older_opsets import with_attributes
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value
from engine.ir.shape_tensors import per_axis
from engine.ir.sizes import assume_if_typical, clamped

#: Exporters write "to the end" as the greatest int32 or int64, or thereabouts.
_OPEN_ENDED = (1 << 31) - 1
#: A longer step than this takes one element of any axis, and might overflow.
_LONGEST_STEP = 1 << 48


@with_attributes("Split", since=2, split=I64)
@operator("Split", since=13)
def split(
    x: Value,
    sizes: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Value]:
    whole = x.shape[ir.axis_of(axis, x.rank)]
    if sizes is not None or num_outputs is None:
        given = () if sizes is None else ir.dims(sizes)
        if given and len(given) < outputs:
            raise ir.invalid(f"there are {len(given)} sizes for {outputs} outputs")
        return ir.split(x, axis, given or [whole // outputs] * outputs)
    if not outputs <= num_outputs <= 1 << 16:
        raise ir.invalid(f"num_outputs is {num_outputs}, and there are {outputs} outputs")
    most = ir.ceil_div(whole, num_outputs)
    ends = [ir.smaller(most * n, whole) for n in range(num_outputs)] + [whole]
    return ir.split(x, axis, [end - start for start, end in zip(ends, ends[1:])])  # noqa: RUF007


@with_attributes("Slice", starts=I64, ends=I64, axes=I64)
@operator("Slice", since=10)
def slice_by_inputs(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts, stops = per_axis(starts), per_axis(ends)
    chosen = ir.axes_of(range(len(firsts)) if axes is None else ir.static_ints(axes), x.rank)
    strides: Sequence[Dim] = [1] * len(firsts) if steps is None else per_axis(steps)
    if not len(firsts) == len(stops) == len(chosen) == len(strides):
        raise ir.invalid("the starts, ends, axes and steps differ in length")
    for axis, *bounds in zip(chosen, firsts, stops, strides):
        x = ir.narrow(x, axis, *_positions(x.shape[axis], *bounds))
    return x


def _positions(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim, Dim]:
    """The first position of a slice, their count, and the step."""
    ir.require(1 - ir.same(step, 0), "a step is 0")
    if step == 1 and all(isinstance(n, int) and 0 < n < _OPEN_ENDED for n in (start, -end)):
        return start, ir.larger(size - start + end, 0), 1  # a crop, in its plainest form
    if ir.assume(step > 0) or ir.static_size(step > 0):
        first = _clamped(start, size, 0, size)
        distance, stride = _clamped(end, size, 0, size) - first, ir.smaller(step, _LONGEST_STEP)
        step = stride
    else:
        first = _clamped(start, size, 0, size - 1)
        distance = first - _clamped(end, size, -1, size - 1)
        stride = ir.smaller(-step, _LONGEST_STEP)
        step = -stride
    # Fixed bounds may well cross on a short axis; computed ones are meant to fit it.
    if isinstance(start, int) and isinstance(end, int):
        distance = distance if ir.holds(distance >= 0) else ir.larger(distance, 0)
    elif not assume_if_typical(distance >= 0):
        distance = clamped(distance, ir.larger(distance, 0))
    return first, ir.ceil_div(distance, stride), step


def _clamped(bound: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """A bound that may count from the end, raised to `low` and then lowered to `high`."""
    if isinstance(bound, int) and abs(bound) >= _OPEN_ENDED and not isinstance(size, int):
        return high if bound > 0 else ir.smaller(low, high)
    # A bound that has other sizes in it than the axis has may well be meant to be clamped.
    fits = assume_if_typical if {*symbols_of(bound)} <= {*symbols_of(size)} else ir.holds

    def limit(position: Dim, limited: Dim) -> Dim:
        return limited if isinstance(bound, int) else clamped(position, limited)

    if estimate(bound) < 0 and ir.assume(bound < 0):
        position = bound + size
        if fits(position >= low):
            return position
        position = limit(position, ir.larger(position, low))
        return position if high == size else ir.smaller(position, high)
    if ir.assume(bound >= 0):
        return bound if fits(bound <= high) else limit(bound, ir.smaller(bound, high))
    return ir.smaller(ir.larger(bound + size * (bound < 0), low), high)


@with_attributes("Pad", since=2, pads=I64, value=F32)
@operator("Pad", since=11)
def pad(
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    chosen = range(x.rank) if axes is None else ir.axes_of(ir.static_ints(axes), x.rank)
    fill = _blank(x) if value is None or value.size == 0 else ir.reshape(value, []).cast(x.dtype)
    return _padded(x, per_axis(pads, 2), chosen, mode, fill)


def _blank(x: Value) -> Value:
    return ir.constant("" if x.dtype == STRING else 0, x.dtype)


def _padded(x: Value, pads: Sequence[Dim], axes: Sequence[int], mode: str, fill: Value) -> Value:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ir.invalid(f"there is no mode {mode!r}")
    if len(pads) != 2 * len(axes):
        raise ir.invalid(f"there are {len(pads)} pads for {len(axes)} axes")
    amounts = dict(zip(axes, zip(pads, pads[len(axes) :])))
    if mode == "constant":
        both = [amounts.get(axis, (0, 0)) for axis in range(x.rank)]
        return ir.pad(x, [low for low, _ in both], [high for _, high in both], fill)
    for axis, (before, after) in amounts.items():
        if before != 0 or after != 0:
            x = _extended(x, axis, before, after, mode)
    return x


def _extended(x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    """Negative amounts crop first, and the padding repeats what is left."""
    skipped = ir.larger(-before, 0)
    size = x.shape[axis] - skipped - ir.larger(-after, 0)
    whole = before + x.shape[axis] + after
    ir.require(size >= (whole > 0), f"no element is left on axis {axis} to pad it with")

    def at(i: Shape) -> Expr:
        position = i[axis] - ir.larger(before, 0)
        if mode == "edge":
            position = ir.smaller(ir.larger(position, 0), size - 1)
        elif mode == "wrap":
            position %= size
        else:
            position = ir.larger(position, -position)
            if not ir.holds((before < size) * (after < size)):
                position %= ir.larger(2 * size - 2, 1)
            position = ir.smaller(position, 2 * size - 2 - position)
        return x[ir.replaced(i, axis, skipped + position)]

    return ir.tabulate(ir.replaced(x.shape, axis, whole), at)


@operator("CenterCropPad", since=18)
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    chosen = range(x.rank) if axes is None else ir.axes_of(axes, x.rank)
    wanted = dict(zip(chosen, per_axis(shape), strict=True))
    growth = [wanted.get(axis, size) - size for axis, size in enumerate(x.shape)]
    before = [ir.larger(more, 0) // 2 - ir.larger(-more, 0) // 2 for more in growth]
    return ir.pad(x, before, [more - low for more, low in zip(growth, before)], _blank(x))


@operator("Trilu", since=14)
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.rank < 2:
        raise ir.invalid("the input must have at least 2 axes")
    offset, blank = ir.constant(0) if k is None else ir.reshape(k, []), _blank(x)

    def at(i: Shape) -> Expr:
        diagonal = ir.index(i[-1] - i[-2])
        return ir.where(
            diagonal >= offset[()] if upper else diagonal <= offset[()], x[i], blank[()]
        )

    return ir.tabulate(x.shape, at)
