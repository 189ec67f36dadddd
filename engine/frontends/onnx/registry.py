"""Operators by domain, name and opset."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    on_host: bool
    built_in: bool

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}
#: The domains in which users have registered operators. Code that depends on one is never cached.
USER_DOMAINS: set[str] = set()


def operator(
    name: str, *, since: int = 1, domain: str = "", on_host: bool = False
) -> Callable[[F], F]:
    """Registers the meaning of an operator from opset `since` until its next registration.

    The function's positional parameters are the node's inputs, None for one that is left out. Its
    keyword parameters are the attributes: numbers, text, arrays, `Subgraph`s or tuples of those.
    If it has the keywords `outputs` or `opset`, they get the node's count of outputs and the
    model's version of the domain. It returns a value or a sequence of them; more than the node
    needs are dropped. `on_host` marks an operator that runs as a host function, for the docs.
    """

    def register(function: F) -> F:
        # The built-in operators come first, so that a user's can replace them.
        built_in = not hasattr(importlib.import_module("engine.frontends.onnx.ops"), "COMPLETE")
        if not built_in:
            USER_DOMAINS.add(domain)
        versions = OPERATORS.setdefault((domain, name), {})
        versions[since] = Operator(domain, name, since, function, on_host, built_in)
        return function

    return register


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    versions = OPERATORS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=-1))
