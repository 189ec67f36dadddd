"""Constant folding: evaluates a constant's recipe when its elements are first needed."""

from collections import Counter

from devices.kernel.dtypes import Array
from devices.kernel.symbolic import estimate
from engine.graph.value import Value
from engine.interpreter.primitives import compute

#: Larger results are not kept, so that a transformed weight lives no longer than its use.
_KEPT_BYTES = 1 << 16


def fold_constant(value: Value) -> Array:
    if not value.known:
        raise TypeError(f"{value} is not a constant")
    order, uses = _recipes(value)
    arrays: dict[Value, Array] = {}
    for made in order:
        node = made.recipe
        assert node is not None
        inputs = [
            arrays[operand] if operand in arrays else operand.array() for operand in node.inputs
        ]
        shape = tuple(map(estimate, made.tensor.shape))
        arrays[made] = compute(node.op, inputs, made.dtype, shape, {}, node.site)
        if arrays[made].nbytes <= _KEPT_BYTES:
            made.data = arrays[made]
        for operand in node.inputs:
            uses[operand] -= 1
            if not uses[operand]:
                arrays.pop(operand, None)
    return arrays[value]


def _recipes(value: Value) -> tuple[list[Value], Counter[Value]]:
    """The values still to be made, operands first, and how often each is used."""
    order: list[Value] = []
    uses: Counter[Value] = Counter()
    seen: set[Value] = set()
    stack = [(value, False)]
    while stack:
        top, ready = stack.pop()
        if ready:
            order.append(top)
        elif top not in seen and top.data is None and top.recipe is not None:
            seen.add(top)
            uses.update(top.recipe.inputs)
            stack += [(top, True), *((operand, False) for operand in top.recipe.inputs)]
    return order, uses
