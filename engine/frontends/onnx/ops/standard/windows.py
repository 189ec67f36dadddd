"""The geometry that convolutions and pools share: a window that slides over padded axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine import ir
from engine.ir import Dim, Shape


@dataclass(frozen=True)
class Window:
    """Each field has one item for each spatial axis."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilations)]

    def counts(self, sizes: Sequence[Dim], ceil_mode: bool = False) -> list[Dim]:
        """How many places the window takes along each axis."""
        counts = []
        axes = zip(sizes, self.spans, self.strides, self.before, self.after)
        for size, span, stride, before, after in axes:
            room = before + size + after - span
            if ceil_mode:  # but no window starts beyond the input
                room = ir.smaller(room + stride - 1, before + size - 1)
            counts.append(room // stride + 1)
        return counts

    def position(self, place: Sequence[Dim], tap: Sequence[Dim]) -> Shape:
        """Where a tap of the window at `place` lies in the input."""
        axes = zip(place, tap, self.strides, self.dilations, self.before)
        return tuple(p * stride + t * dilation - low for p, t, stride, dilation, low in axes)


def window_of(
    sizes: Sequence[Dim],
    kernel_shape: Sequence[Dim],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Window:
    """From ONNX's attributes, for an input with these spatial `sizes`."""
    rank, taps = len(sizes), tuple(map(ir.static_size, kernel_shape))
    strides, dilations = tuple(strides) or (1,) * rank, tuple(dilations) or (1,) * rank
    pads = tuple(pads) or (0,) * 2 * rank
    if not rank or {len(taps), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ir.invalid(f"the kernel, strides, dilations and pads must fit {rank} spatial axes")
    if min(*taps, *strides, *dilations) < 1 or min(pads) < 0:
        raise ir.invalid("the kernel, strides and dilations must be positive, and no pad negative")
    if auto_pad in ("NOTSET", ""):
        return Window(taps, strides, dilations, pads[:rank], pads[rank:])
    if auto_pad not in ("VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ir.invalid(f"there is no auto_pad {auto_pad!r}")
    bare = Window(taps, strides, dilations, (0,) * rank, (0,) * rank)
    if auto_pad == "VALID":
        return bare
    totals = []
    for size, stride, span in zip(sizes, strides, bare.spans):
        total = (ir.ceil_div(size, stride) - 1) * stride + span - size
        totals.append(total if span >= stride else ir.larger(total, 0))
    return Window(taps, strides, dilations, *halves(totals, auto_pad == "SAME_UPPER"))


def halves(totals: Sequence[Dim], more_after: bool) -> tuple[Shape, Shape]:
    """Shares each total of padding between the start and the end."""
    less = tuple(total // 2 for total in totals)
    more = tuple(total - half for total, half in zip(totals, less))
    return (less, more) if more_after else (more, less)
