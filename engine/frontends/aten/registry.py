"""ATen operators by name."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}
#: The operators that take or give complex tensors, as floats with a last axis of two parts.
COMPLEX_OPERATORS: dict[str, Callable[..., Any]] = {}


def aten(names: str, table: dict[str, Callable[..., Any]] = OPERATORS) -> Callable[[F], F]:
    """Registers a function under names such as "max.dim", or "add" for all its other overloads.

    It gets the type of the first result, and then the arguments of the operator's schema, less
    the keywords that only describe the result. A size that depends on data is None in that type.
    What it returns is cast to the dtypes that PyTorch gives. An operator that PyTorch defines by
    others is kept whole only if its overload is named, as in "linear.default".
    """

    def register(function: F) -> F:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


def find_operator(
    name: str, table: dict[str, Callable[..., Any]] = OPERATORS
) -> Callable[..., Any] | None:
    return table.get(name) or table.get(name.rpartition(".")[0])
