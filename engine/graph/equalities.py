"""The equalities between sizes that a run of guards has established."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from devices.kernel.symbolic import Dim, Sym, atoms, substitute


class Equalities(Mapping[Sym, Dim]):
    """Each solved atom, in terms of those that are not.

    A value is brought up to date when it is read, so a guard costs the same however many there are.
    """

    def __init__(self) -> None:
        self._values: dict[Sym, Dim] = {}
        self._current: set[Sym] = set()

    def and_(self, atom: Sym, value: Dim) -> Equalities:
        """These, and one more."""
        more = Equalities()
        more._values = self._values | {atom: substitute(value, self)}
        return more

    def __getitem__(self, atom: Sym) -> Dim:
        values, stack = self._values, [(atom, False)]
        while stack:
            top, is_ready = stack.pop()
            if is_ready:
                values[top] = substitute(values[top], values)
            elif top not in self._current:
                solved = [(inner, False) for inner in atoms(values[top]) if inner in values]
                stack += [(top, True), *solved] if solved else []
                self._current.add(top)
        return values[atom]

    def __contains__(self, atom: object) -> bool:
        return atom in self._values

    def __iter__(self) -> Iterator[Sym]:
        return iter(list(self._values))

    def __len__(self) -> int:
        return len(self._values)
