"""Matches the `placement` setting's patterns against the names of inputs, weights and nodes."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from engine.errors import ConfigError
from engine.graph.nodes import Module, origins_of


class Pins:
    """Where patterns disagree, the longest without its `*`s wins, and then the first."""

    def __init__(self, rules: Sequence[tuple[str, str]]) -> None:
        self._rules = sorted(rules, key=lambda rule: -len(rule[0].replace("*", "")))

    def device_for(self, names: Iterable[str]) -> str | None:
        if not self._rules:
            return None
        known = [name for name in names if name]
        matching = (d for pattern, d in self._rules if any(_matches(n, pattern) for n in known))
        return next(matching, None)

    def check(self, module: Module) -> None:
        """Raises ConfigError for a pattern that matches nothing."""
        names = [name for name in dict.fromkeys(_names_in(module)) if name] if self._rules else []
        for pattern, _ in self._rules:
            if not any(_matches(name, pattern) for name in names):
                close = difflib.get_close_matches(pattern, names, n=3, cutoff=0.3) or names[:3]
                raise ConfigError(
                    f"placement: {pattern!r} matches no input, weight or node; "
                    f"the model has names such as {', '.join(map(repr, close))}"
                )


def _matches(name: str, pattern: str) -> bool:
    # Brackets are literal, since names such as "layers[0]" have them.
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def _names_in(module: Module) -> Iterator[str]:
    for function in module.functions:
        body = function.body
        yield from (param.name for param in body.params)
        yield from function.source_names
        yield from (node.site.name for node in body.walk())
        yield from (value.name for value in origins_of(body.captures()))
