"""Chooses how a processor wants a product's constant weights, and which arithmetic it uses."""

from devices.cpu.codegen import blocks, tiles
from devices.cpu.codegen.winograd import patch_for
from devices.cpu.machine import Machine
from devices.kernel.dtypes import I16
from devices.kernel.formats import Codes, Plain
from devices.kernel.panels import Panels
from devices.kernel.product import Arithmetic, Request
from devices.kernel.symbolic import estimate, product

#: Rows are rounded into a thread's scratch, so a longer sum is done in float32.
_DEEPEST_ROUNDED = 1 << 17


def layout_for(request: Request, machine: Machine, bfloat16: bool) -> tuple[Panels, Arithmetic]:
    """`bfloat16` says that float weights and rows may be rounded to it."""
    format, width = request.format, tiles.vectors_for(machine, request.shape[-1]) * machine.lanes
    if request.arithmetic == "int32":
        is_by_fours = request.rows != I16 and "bytes" in machine.dots
        return Panels(width, 4 if is_by_fours else 2), "int32"
    may_round = estimate(product(request.shape[1:-1])) <= _DEEPEST_ROUNDED
    if request.arithmetic == "int8" and may_round and blocks.suits(request):
        assert isinstance(format, Codes)
        return Panels(width, 4, blocks.group_of(format) * format.bits // 8), "int8"
    if not isinstance(format, Plain):
        return Panels(width), "float32"
    if bfloat16 and may_round:
        return Panels(width, 2), "bfloat16"
    return Panels(width, patch=patch_for(request, machine)), "float32"
