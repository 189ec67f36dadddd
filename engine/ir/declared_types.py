"""The types that a Builder's functions declare. A size is a number, a name or `ANY_SIZE`."""

from collections.abc import Sequence

from devices.kernel.symbolic import Dim, Sym, symbol
from engine.graph.control import Cast
from engine.graph.types import ObjectType, OptionalType, SequenceType, TensorType, Type
from engine.graph.value import Value
from engine.ir.sizes import constant, invalid
from engine.ir.tracer import tracer

ANY_SIZE = symbol("?")

#: What each name of a size stands for.
Names = dict[Sym, Dim]


def instantiated(declared: Type, names: Names) -> Type:
    """The type in the current function, with a new symbol for each name that is not known yet."""
    if not isinstance(declared, TensorType):
        return declared

    def size(dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        if dim == ANY_SIZE or dim not in names:
            names[dim] = tracer().symbol("" if dim == ANY_SIZE else dim.name)
        return names[dim]

    return TensorType(declared.dtype, tuple(map(size, declared.shape)))


def generalised(actual: Type, names: Names) -> Type:
    """The declaration that says as much of a type as a caller can use."""
    if isinstance(actual, SequenceType) and actual.shape is not None:
        return SequenceType(
            actual.dtype, tuple(d if type(d) is int else None for d in actual.shape)
        )
    if not isinstance(actual, TensorType):
        return actual
    known = {size: name for name, size in names.items()}
    shape = (dim if isinstance(dim, int) else known.get(dim, ANY_SIZE) for dim in actual.shape)
    return TensorType(actual.dtype, tuple(shape))


def as_value(given: object, declared: Type | None = None) -> Value:
    """A Python number takes the declared dtype."""
    if isinstance(given, Value):
        return given
    is_plain = isinstance(declared, TensorType) and not hasattr(given, "dtype")
    value = constant(given, declared.dtype if is_plain else None)  # type: ignore[union-attr]
    if value.dtype.hasobject and not all(isinstance(item, str) for item in value.array().flat):
        raise invalid(f"expected a value, an array or a number, got {given!r}")
    return value


def matches(actual: Type, declared: Type, names: Names, what: str) -> bool:
    """Whether a type is sure to fit. It binds new names, and raises if the type never can."""
    if isinstance(declared, OptionalType) and not isinstance(actual, ObjectType):
        inner = actual.inner if isinstance(actual, OptionalType) else actual
        return matches(inner, declared.inner, {}, what)
    if declared == ObjectType() or actual == declared == ObjectType(getattr(declared, "key", "")):
        return True
    if actual == ObjectType() or isinstance(actual, OptionalType):
        return False
    if isinstance(declared, SequenceType) and isinstance(actual, SequenceType):
        if actual.dtype == declared.dtype:
            return True  # An element's shape is checked when it is taken out.
    elif isinstance(declared, TensorType) and isinstance(actual, TensorType):
        pairs = [
            (size, dim if isinstance(dim, int) else names.setdefault(dim, size))
            for size, dim in zip(actual.shape, declared.shape)
            if dim != ANY_SIZE
        ]
        clash = any(type(a) is int and type(b) is int and a != b for a, b in pairs)
        if (actual.dtype, len(actual.shape), clash) == (declared.dtype, len(declared.shape), False):
            return all(a == b for a, b in pairs)
    raise invalid(f"{what}: expected {declared}, got {actual}")


def conformed(values: Sequence[Value], declared: Sequence[Type], names: Names) -> list[Value]:
    """Values as the declared types, checked at run time only if they must be."""
    if len(values) != len(declared):
        raise invalid(f"expected {len(declared)} results, got {len(values)}")
    bound = dict(names)
    if all([matches(v.type, t, bound, "a result") for v, t in zip(values, declared)]):  # noqa: C419
        return list(values)
    bound = dict(names)
    return list(tracer().emit(Cast(), values, [instantiated(t, bound) for t in declared]))
