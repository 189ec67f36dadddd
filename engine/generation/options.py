"""How tokens are chosen and when to stop: the caller's options over the model's own defaults."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypedDict

from engine.errors import ConfigError, ModelError
from engine.frontends.folders import GENAI, ModelFiles


class Overrides(TypedDict, total=False):
    """The keywords of a Generator's methods. None leaves the model's default."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop_tokens: Iterable[int] | None
    stop_strings: Iterable[str] | None


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    #: Without it, the likeliest token is taken, whatever the temperature.
    samples: bool = False

    def overridden(self, overrides: Mapping[str, Any]) -> "Options":
        """Asking for a temperature or a filter is asking to sample."""
        given = _checked(overrides)
        asks = not given.keys().isdisjoint(("temperature", "top_k", "top_p", "min_p"))
        return replace(self, **given, samples=self.samples or asks)


def defaults_of(files: ModelFiles) -> Options:
    options = Options()
    search, generation = files.document(GENAI).section("search"), "generation_config.json"
    for document in (files.config, files.document(generation), files.genai, search):
        found = {key: document.entries.get(key) for key in _CHECKS if key != "seed"}
        try:
            given = _checked(found | {"stop_tokens": document.entries.get("eos_token_id")})
        except ConfigError as error:
            raise ModelError(f"{document.label}: {error}") from None
        samples = document.need("do_sample", bool, options.samples)
        options = replace(options, **given, samples=samples)
    return options


def _checked(overrides: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for key, value in overrides.items():
        if key not in _CHECKS:
            raise ConfigError(f"there is no option {key!r}; choose from {', '.join(_CHECKS)}")
        expected, convert = _CHECKS[key]
        if value is not None:
            try:
                checked[key] = convert(value)
            except (TypeError, ValueError):
                raise ConfigError(f"{key}: expected {expected}, not {value!r:.60}") from None
    return checked


def _count(value: Any) -> int:
    if isinstance(value, bool) or operator.index(value) < 0:
        raise ValueError
    return operator.index(value)


def _number(holds: Callable[[float], bool]) -> Callable[[Any], float]:
    def convert(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or not holds(float(value)):
            raise ValueError
        return float(value)

    return convert


def _tokens(value: Any) -> frozenset[int]:
    return frozenset(map(_count, value if isinstance(value, Iterable) else [value]))


def _strings(value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(each, str) and each for each in strings):
        raise ValueError
    return strings


_WHOLE = "a whole number from 0", _count
_CHECKS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "max_new_tokens": _WHOLE,
    "temperature": ("a number from 0", _number(lambda x: 0 <= x < math.inf)),
    "top_k": _WHOLE,
    "top_p": ("a number from 0 to 1", _number(lambda x: 0 <= x <= 1)),
    "min_p": ("a number from 0 to 1", _number(lambda x: 0 <= x <= 1)),
    "repetition_penalty": ("a number above 0", _number(lambda x: 0 < x < math.inf)),
    "seed": _WHOLE,
    "stop_tokens": ("token ids", _tokens),
    "stop_strings": ("strings that are not empty", _strings),
}
