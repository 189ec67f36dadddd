"""Turns symbolic sizes into one fast Python function."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from devices.kernel.symbolic import Dim, Sym, symbols_of, terms

_ATOMS = {
    "div": "{0} // {1} if {1} else 0",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "ge": "int({0} >= 0)",
    "eq": "int({0} == 0)",
}


class Formula:
    """Evaluates `dims`, over `symbols` if given. Its code is generated when first needed."""

    def __init__(self, dims: Sequence[Dim], symbols: Sequence[Sym] | None = None) -> None:
        self.dims = tuple(dims)
        self._symbols = symbols_of(*dict.fromkeys(self.dims)) if symbols is None else symbols

    @cached_property
    def _evaluate(self) -> Callable[..., tuple[int, ...]]:
        if any(isinstance(dim, Sym) for dim in self.dims):
            return _generate(self._symbols, self.dims)
        fixed: Any = self.dims
        return lambda *values: fixed

    def at(self, values: Sequence[int]) -> tuple[int, ...]:
        """For the values of the symbols, in order."""
        return self._evaluate(*values)

    def __call__(self, known: Mapping[Sym, int]) -> tuple[int, ...]:
        return self._evaluate(*[known[symbol] for symbol in self._symbols])


def _generate(symbols: Sequence[Sym], dims: Sequence[Dim]) -> Callable[..., tuple[int, ...]]:
    """The source holds only numbers and names of its own, never a name from a model."""
    names: dict[Sym, str] = {symbol: f"s{n}" for n, symbol in enumerate(symbols)}
    lines = [f"def evaluate({', '.join(f's{n}' for n in range(len(symbols)))}):"]

    def name(x: Dim) -> str:
        if not isinstance(x, Sym):
            return f"({int(x)})"
        if x not in names:
            if x.op == "sum":
                source = " + ".join(
                    "*".join([name(scale), *map(name, monomial)])
                    for monomial, scale in terms(x).items()
                )
            elif x.op in _ATOMS:
                source = _ATOMS[x.op].format(*map(name, x.args))
            else:
                raise KeyError(f"the size {x} is not bound here")
            names[x] = f"t{len(lines)}"
            lines.append(f" {names[x]} = {source}")
        return names[x]

    results = "".join(f"{name(dim)}, " for dim in dims)
    scope: dict[str, Any] = {}
    exec("\n".join([*lines, f" return ({results})"]), scope)
    function: Callable[..., tuple[int, ...]] = scope["evaluate"]
    return function
