"""Works out the elements of small integer tensors as symbolic sizes.

This is what turns Shape, Gather, Concat and Reshape into arithmetic on the host. It evaluates the
maps themselves, so no operator needs a rule of its own.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from devices.kernel import symbolic
from devices.kernel.dtypes import BOOL, I32, I64, DType, limits
from devices.kernel.expr import Expr, Rewriter
from devices.kernel.symbolic import Dim, Shape, Sym, choose, either, flatten, larger, same, smaller
from engine.graph.primitives import Map
from engine.graph.types import TensorType
from engine.graph.value import Value
from engine.ir.sizes import assume, check_rank, invalid, is_too_complex, read_sizes, static_size
from engine.ir.tracer import simplify, tracer

_MOST_ELEMENTS = 32
_DEEPEST = 40
#: Conditions multiply out, so that a chain of them would otherwise grow exponentially.
_MOST_TERMS = 24
_TRACKED = (BOOL, I32, I64)
#: The operations whose result may not fit in its dtype.
_WRAPPING = ("add", "sub", "mul", "neg", "abs", "cast")
#: No size of a tensor reaches this: the VM refuses it, and no memory holds it.
_LARGEST_SIZE = 1 << 58
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: larger(a, -a),
    "min": smaller,
    "max": larger,
    "lt": operator.lt,
    "le": operator.le,
    "eq": same,
    "ne": lambda a, b: 1 - same(a, b),
}
_ON_BOOLS: dict[str, Callable[..., Any]] = {
    "and": operator.mul,
    "or": either,
    "not": lambda a: 1 - a,
    "min": operator.mul,
    "max": either,
    "eq": same,
    "xor": lambda a, b: 1 - same(a, b),
}


class _Opaque(Exception):
    """The element is no simple function of sizes."""


def is_tracked(tensor: TensorType) -> bool:
    fixed = [dim for dim in tensor.shape if isinstance(dim, int)]
    is_small = len(fixed) == len(tensor.shape) and math.prod(fixed) <= _MOST_ELEMENTS
    return is_small and tensor.dtype in _TRACKED


def known_elements(op: Map, inputs: tuple[Value, ...]) -> Shape | None:
    """The elements of a map over shape tensors, if no tensor has to be read for them."""
    if not all(v.content is not None or (v.known and is_tracked(v.tensor)) for v in inputs):
        return None
    try:
        return _Evaluation(op, inputs, 0).elements()
    except _Opaque:
        return None


def elements_of(value: Value, depth: int = 0) -> Shape:
    """The elements of a tensor. What must be read is read as near to its origin as can be, so that
    fixed sizes stay fixed, and a length that is used twice is one symbol."""
    if value.content is not None:
        return value.content
    if value.known:
        return tuple(int(element) for element in value.array().flat)
    read, recipe = tracer().scopes[-1].read, value.recipe
    if value not in read and recipe is not None and depth < _DEEPEST:
        if not isinstance(recipe.op, Map):
            return elements_of(recipe.inputs[0], depth + 1)
        if all(is_tracked(operand.tensor) for operand in recipe.inputs):
            with suppress(_Opaque):
                read[value] = _Evaluation(recipe.op, recipe.inputs, depth + 1).elements()
    return read_sizes(value)


class _Evaluation:
    def __init__(self, op: Map, inputs: tuple[Value, ...], depth: int) -> None:
        self.op, self.inputs, self.depth = op, inputs, depth

    def elements(self) -> Shape:
        return tuple(self.expr(self.op.body, at) for at in _positions(self.op.counters, {}))

    def dim(self, x: Dim, at: Mapping[Sym, Dim]) -> Dim:
        if isinstance(x, int) or not x.varies:
            return x
        data = {a: self.expr(a.args[0], at) for a in symbolic.atoms(x) if a.op == "data"}
        return Rewriter({**at, **data}).dim(x)

    def expr(self, expr: Expr, at: Mapping[Sym, Dim]) -> Dim:
        if expr.dtype not in _TRACKED:
            raise _Opaque
        if expr.op == "const":
            return int(expr.attr)
        if expr.op == "index":
            return self.dim(expr.dims[0], at)
        if expr.op == "load":
            source = self.inputs[expr.attr]
            position = flatten([self.dim(i, at) for i in expr.dims], source.tensor.shape)
            elements = elements_of(source, self.depth)
            if not isinstance(position, int) or not 0 <= position < len(elements):
                raise _Opaque
            return elements[position]
        if expr.op in ("where", "when"):
            condition = self.expr(expr.args[0], at)
            if isinstance(condition, int):
                return self.expr(expr.args[1 if condition else 2], at)
            if expr.args[2].op == "fault" and assume(condition):
                return self.expr(expr.args[1], at)
            return _simple(choose(condition, *(self.expr(arg, at) for arg in expr.args[1:])))
        if expr.op == "fold":
            if not all(value.known or value.content is not None for value in self.inputs):
                raise _Opaque  # reading the result is cheaper than reading all that goes into it
            items = [self.expr(expr.args[0], inner) for inner in _positions(expr.counters, at)]
            if not items:
                raise _Opaque
            total, *others = items
            for item in others:
                total = self.combine(expr.attr, expr, [total, item])
            return total
        return self.combine(expr.op, expr, [self.expr(arg, at) for arg in expr.args])

    def combine(self, op: str, expr: Expr, args: list[Dim]) -> Dim:
        table = _ON_BOOLS if expr.args and expr.args[0].dtype == BOOL else _ON_INTEGERS
        result: Dim
        if op == "cast":
            result = 1 - same(args[0], 0) if expr.dtype == BOOL else args[0]
        elif op in ("div", "rem") and assume(args[0] >= 0) and assume(args[1] > 0):
            result = args[0] // args[1] if op == "div" else args[0] % args[1]
        elif op in table:
            result = table[op](*args)
        else:
            raise _Opaque
        result = _simple(result) if isinstance(result, Sym) else int(result)
        widens = op == "cast" and expr.dtype != I32
        if op in _WRAPPING and not widens and not _fits(result, expr.dtype):
            raise _Opaque  # it wraps round, which a kernel does rightly
        return result


def _fits(x: Dim, dtype: DType) -> bool:
    """Whether it is sure to, or else does for typical sizes and can be assumed to."""
    least, greatest = map(int, limits(dtype))
    low, high = _range_of(x)
    return (
        least <= symbolic.estimate(x) <= greatest
        and (high <= greatest or assume(x <= greatest))
        and (low >= least or assume(x >= least))
    )


def _range_of(x: Dim) -> tuple[int, int]:
    low = high = 0
    for monomial, scale in symbolic.terms(x).items():
        ends = [scale]
        for atom in monomial:
            ends = [end * other for end in (min(ends), max(ends)) for other in _range_of_atom(atom)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _range_of_atom(atom: Sym) -> tuple[int, int]:
    if atom.op == "symbol":
        return (-(1 << 63), (1 << 63) - 1) if atom.signed else (0, _LARGEST_SIZE)
    if atom.op in symbolic.CONDITIONS:
        return 0, 1
    (a_low, a_high), (b_low, b_high) = map(_range_of, atom.args)
    if atom.op == "div":
        most = max(-a_low, a_high)
        return -most if atom.signed else 0, most
    pick = min if atom.op == "min" else max
    return pick(a_low, b_low), pick(a_high, b_high)


def _simple(x: Dim) -> Dim:
    if len(symbolic.terms(x)) > _MOST_TERMS or is_too_complex(x):
        raise _Opaque
    return x


def _positions(counters: tuple[Sym, ...], at: Mapping[Sym, Dim]) -> list[dict[Sym, Dim]]:
    extents = [counter.extent for counter in counters if isinstance(counter.extent, int)]
    if len(extents) < len(counters) or math.prod(extents) > _MOST_ELEMENTS:
        raise _Opaque
    return [{**at, **dict(zip(counters, i))} for i in itertools.product(*map(range, extents))]


def dims(value: Value) -> list[Dim]:
    """The elements of an integer tensor as sizes, flattened; read at run time if need be."""
    if value.dtype.kind not in "iub":
        raise invalid(f"expected integers, got {value.type}")
    if value.known:
        return [int(element) for element in value.array().flat]
    return list(simplify(elements_of(value)))


def per_axis(value: Value, each: int = 1) -> list[Dim]:
    """`dims`, of a tensor with `each` elements for every axis of another. Too many are not read."""
    check_rank(static_size(value.size) // each)
    return dims(value)
