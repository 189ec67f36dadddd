"""Values: the edges of a graph, which operators handle like arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from devices.kernel.dtypes import Array, DType
from devices.kernel.expr import Arithmetic, Expr
from devices.kernel.symbolic import Dim, Shape, product
from engine.graph.types import TensorType, Type

if TYPE_CHECKING:
    from engine.graph.nodes import Node


class Operations(NamedTuple):
    """What a value's operators do. `engine.ir`, which is built on values, supplies them."""

    simplify: Callable[[Shape], Shape]
    fold_constant: Callable[[Value], Array]
    elementwise: Callable[..., Value]
    element: Callable[[Value, tuple[Any, ...]], Expr]


class Value(Arithmetic):
    """A parameter, a node's output, or a constant.

    A constant (`known`) belongs to no block. It holds either its `data` or the `recipe`, a node
    over other constants, that `array` evaluates when somebody needs the result.
    """

    __slots__ = ("content", "data", "formatted", "known", "name", "recipe", "type")
    operations: ClassVar[Operations]

    def __init__(self, type: Type, name: str = "", data: Array | None = None) -> None:
        self.type, self.name, self.data = type, name, data
        self.known = data is not None
        #: Whether it is a constant whose recipe decodes a weight format.
        self.formatted = False
        #: Also kept for small integer tensors, whose elements may be needed as sizes.
        self.recipe: Node | None = None
        #: The elements of a shape tensor, if they are known in terms of symbols.
        self.content: Shape | None = None

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise TypeError(f"expected a tensor, got {self.type}")
        return self.type

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    @property
    def shape(self) -> Shape:
        """In the simplest terms that the guards so far allow."""
        return self.operations.simplify(self.tensor.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def array(self) -> Array:
        """The elements of a constant. The result may be a strided view; never write to it."""
        return self.operations.fold_constant(self) if self.data is None else self.data

    @classmethod
    def apply(cls, op: str, *operands: Any) -> Value:
        return cls.operations.elementwise(lambda *elements: Expr.apply(op, *elements), *operands)

    def cast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.operations.elementwise(lambda x: x.cast(dtype), self)

    def __getitem__(self, index: Dim | Expr | tuple[Dim | Expr, ...]) -> Expr:
        """One element, inside `tabulate`. An index that is an Expr is checked when it runs."""
        return self.operations.element(self, index if isinstance(index, tuple) else (index,))

    __iter__ = None

    def __repr__(self) -> str:
        return f"Value({self.name!r}: {self.type})"
