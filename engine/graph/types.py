"""The types of values in a graph."""

from dataclasses import dataclass
from typing import TypeAlias

from devices.kernel.dtypes import STRING, DType, name_of
from devices.kernel.symbolic import Dim, Shape, Sym, product


def dtype_text(dtype: DType) -> str:
    return "string" if dtype == STRING else name_of(dtype)


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> Dim:
        return product((self.dtype.itemsize, *self.shape))

    def __str__(self) -> str:
        return f"{dtype_text(self.dtype)}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class SequenceType:
    """A list of tensors. `shape` has what all share: None for a size, or a rank, that differs."""

    dtype: DType
    shape: tuple[int | Sym | None, ...] | None = None

    def __str__(self) -> str:
        return f"sequence of {dtype_text(self.dtype)}"


@dataclass(frozen=True)
class OptionalType:
    """A value of the type `inner`, or None. Sizes in `inner` are only a hint."""

    inner: "Type"

    def __str__(self) -> str:
        return f"optional {self.inner}"


@dataclass(frozen=True)
class ObjectType:
    """Any other value, by its type key: "map", "tuple", "closure", or "any" if it is not known."""

    key: str = "any"
    #: For a map of scalars, the dtype of its values.
    dtype: DType | None = None

    def __str__(self) -> str:
        return self.key


Type: TypeAlias = TensorType | SequenceType | OptionalType | ObjectType
