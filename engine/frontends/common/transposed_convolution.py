"""A transposed convolution as ordinary ones, whose channels are then interleaved.

Output `q * stride + phase` is a sum over the inputs near `q`, times those taps that fall on the
phase. So each phase is a convolution of stride 1. Phases share one only if their windows are alike:
a window padded with zero weights would turn an infinity outside it into NaN.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from devices.kernel.symbolic import flatten, unflatten
from engine import ir
from engine.frontends.common.windows import Window
from engine.ir import Dim, Expr, Shape, Value


class _Share(NamedTuple):
    """Along one axis, `phases` from `phase` on. The first has the `taps`, and each other the taps
    after those of the one before. The nth tap meets the input `lag + n * dilation` before `q`."""

    phase: int
    phases: int
    taps: range
    lag: int
    dilation: int

    @property
    def reach(self) -> int:
        return self.lag + (len(self.taps) - 1) * self.dilation


def by_phases(
    x: Value, w: Value, window: Window, groups: int, cropped: Shape, counts: Sequence[Dim]
) -> Value:
    """`counts` outputs along each axis, after the first `cropped`."""
    strides, features = window.strides, w.shape[1]
    axes = list(map(_shares, window.taps, strides, window.dilations))
    ends = [ir.ceil_div(c + count, s) for c, count, s in zip(cropped, counts, strides)]
    parts = {}
    for shares in itertools.product(*axes):
        # Values of q that the crop would drop are not computed.
        skipped = [ir.smaller(c // s, share.reach) for c, s, share in zip(cropped, strides, shares)]
        beyond = [end - size - share.lag for end, size, share in zip(ends, x.shape[2:], shares)]
        part = ir.conv(
            x,
            _filters(w, shares, groups),
            strides=[1] * len(strides),
            dilations=[share.dilation for share in shares],
            before=[share.reach - skip for share, skip in zip(shares, skipped)],
            after=[ir.larger(more, 0) for more in beyond],
            groups=groups,
        )
        parts[shares] = part, skipped

    def at(i: Shape, shares: tuple[_Share, ...] = ()) -> Expr:
        places = [n + c for n, c in zip(i[2:], cropped)]
        phases = [place % stride for place, stride in zip(places, strides)]
        if (axis := len(shares)) < len(axes):
            cases = _cases(axes[axis], strides[axis])
            values = [at(i, (*shares, s)) if s else ir.const(0, x.dtype) for s in cases.values()]
            return ir.pick(phases[axis], list(cases)[1:], values.__getitem__)
        (part, skipped), (group, feature) = parts[shares], unflatten(i[1], [groups, features])
        own = [phase - share.phase for phase, share in zip(phases, shares)]
        channel = flatten([group, *own, feature], [groups, *(s.phases for s in shares), features])
        pixel = [place // stride - skip for place, stride, skip in zip(places, strides, skipped)]
        return part[(i[0], channel, *pixel)]

    return ir.tabulate([x.shape[0], groups * features, *counts], at)


def _shares(taps: int, stride: int, dilation: int) -> list[_Share]:
    if dilation == 1:
        longer = taps % stride
        runs = [(0, longer), (longer, min(stride, taps))]
        return [_Share(a, b - a, range(a, taps, stride), 0, 1) for a, b in runs if a < b]
    common = math.gcd(stride, dilation)
    step = stride // common
    shares = []
    for tap in range(min(step, taps)):
        lag, phase = divmod(tap * dilation, stride)
        shares.append(_Share(phase, 1, range(tap, taps, step), lag, dilation // common))
    return shares


def _cases(shares: Sequence[_Share], stride: int) -> dict[int, _Share | None]:
    """By the first of each run of phases, in order: its share, or None if no tap falls on it."""
    gaps = dict.fromkeys(s.phase + s.phases for s in shares if s.phase + s.phases < stride)
    cases = gaps | {share.phase: share for share in shares}
    return {phase: cases[phase] for phase in sorted(cases)}


def _filters(w: Value, shares: Sequence[_Share], groups: int) -> Value:
    """`[groups * phases * features, channels / groups, *taps]`."""
    inner, features, rank = w.shape[0] // groups, w.shape[1], len(shares)
    counts, lengths = [s.phases for s in shares], [len(s.taps) for s in shares]

    def at(i: Shape) -> Expr:
        group, *phases, feature, channel = i[:-rank]
        axes = zip(shares, phases, i[-rank:])
        taps = [share.taps[-1] + phase - j * share.taps.step for share, phase, j in axes]
        return w[(group * inner + channel, feature, *taps)]

    filters = ir.tabulate([groups, *counts, features, inner, *lengths], at)
    return ir.reshape(filters, [groups * math.prod(counts) * features, inner, *lengths])
