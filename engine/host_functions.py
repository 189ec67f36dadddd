"""Host functions by name: Python code for the operators that have no parallel form."""

import operator
import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from devices.kernel.dtypes import U64, Array
from engine.errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

#: The interpreter registers this one, for the element types that no kernel has.
PRIMITIVE = "primitive"

_functions: dict[str, Callable[..., Any]] = {}
_keys: list[random.Random] = [random.SystemRandom()]


def host_function(name: str) -> Callable[[F], F]:
    """Registers a function under a stable name, by which compiled programs refer to it.

    It is given NumPy arrays, which it must not change, and returns one result or a tuple of them.
    A ValueError, IndexError or KeyError from it becomes an error that names the node.
    """

    def register(function: F) -> F:
        _functions[name] = function
        return function

    return register


@host_function("random_key")
def _random_key() -> Array:
    """It is here so that a cached model that draws numbers starts without the operators."""
    return np.array(_keys[0].getrandbits(64), U64)


def seed_keys(seed: int) -> None:
    """From now on, the random operators that have no seed of their own repeat with this one."""
    _keys[0] = random.Random(operator.index(seed))


def is_registered(name: str) -> bool:
    return name in _functions


def find_host_function(name: str) -> Callable[..., Any]:
    if name not in _functions:
        raise UnsupportedError(f"the host function {name!r} is not registered in this process")
    return _functions[name]
