"""The window of a convolution or a pool, from its attributes."""

from collections.abc import Sequence

from engine import ir
from engine.frontends.common.windows import Window
from engine.ir import Dim, Shape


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
