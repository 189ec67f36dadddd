"""A model's variants, each compiled under different guards, and the dispatch among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from devices.system.locks import COMPILE_LOCK
from engine.errors import UnsupportedError
from engine.graph.carrying import Carrying
from engine.graph.guards import Respecialise, Samples
from engine.graph.nodes import Module
from engine.graph.ports import Signature
from engine.storage.programs import MOST_VARIANTS
from engine.vm.code import Code

R = TypeVar("R")

#: Variants that one call may compile before it falls back on one that assumes nothing.
_MOST_ATTEMPTS = 6


class CallKind(NamedTuple):
    """The calls that one variant could serve, if its guards held."""

    overridden: tuple[str, ...] = ()
    #: The rank of each input that declares none; -1 for an absent one.
    ranks: tuple[int, ...] = ()
    #: Whether each kernel has a segment to itself, as hooks need.
    split: bool = False
    #: Whether the graph is run as it was traced, by the interpreter.
    interpreted: bool = False
    #: For the steps of a stream, what it carries.
    carrying: Carrying | None = None
    #: The positions of the outputs of "main" that are computed; none stands for all.
    wanted: tuple[int, ...] = ()

    def describe(self) -> str:
        """Why its first variant is needed."""
        traits = {
            "a stream": self.carrying is not None,
            f"overriding {', '.join(self.overridden)}": self.overridden,
            f"inputs of the ranks {list(self.ranks)}": self.ranks,
            "a run with hooks": self.split,
        }
        return f"the first for {' and '.join(t for t, has in traits.items() if has) or 'the model'}"


class Variant:
    """A program that is read only when it is first wanted."""

    def __init__(self, read: Callable[[], Code | Module | None]) -> None:
        self._read: Callable[[], Code | Module | None] | None = read
        self._program: Code | Module | None = None

    @property
    def program(self) -> Code | Module | None:
        """None if the cache has lost it since it was listed."""
        with COMPILE_LOCK:
            if self._read is not None:
                self._program, self._read = self._read(), None
            return self._program


class Variants:
    """`stored` lists those of a kind that need no compiling, newest first."""

    def __init__(self, stored: Callable[[CallKind], Sequence[Variant]]) -> None:
        self._stored = stored
        #: Each kind's, the most recently used first. Readers need no lock: a tuple never changes.
        self.known: dict[CallKind, tuple[Variant, ...]] = {}
        self._first: dict[CallKind, Variant] = {}

    def of(self, kind: CallKind) -> tuple[Variant, ...]:
        if (known := self.known.get(kind)) is not None:
            return known
        with COMPILE_LOCK:
            if len(self.known) >= MOST_VARIANTS and kind not in self.known:
                for old in [key for key in list(self.known) if key not in self._first][:1]:
                    del self.known[old]
            return self.known.setdefault(kind, tuple(self._stored(kind)))

    def oldest(self, kind: CallKind) -> Variant | None:
        """The first that was built of a kind, if it can still be read."""
        if kind in self._first:
            return self._first[kind]
        return next((v for v in reversed(self.of(kind)) if v.program is not None), None)

    def pin(self, kind: CallKind, variant: Variant) -> None:
        """Makes it the oldest, which is never dropped."""
        if kind not in self._first and variant not in self.of(kind):
            self._promote(kind, variant)
        self._first.setdefault(kind, variant)

    def run(
        self,
        kind: CallKind,
        attempt: Callable[[Variant], R],
        build: Callable[[CallKind, Samples], Variant],
        inputs: Callable[[], Mapping[str, Any]],
    ) -> R:
        """Returns `attempt` of the first variant whose guards hold, building one if none does.

        `inputs` gives the call's inputs in host memory.
        """
        failures = []
        tried = self.of(kind)
        for variant in tried:
            try:
                result = attempt(variant)
            except Respecialise as failure:
                failures.append(failure.with_traceback(None))
            else:
                if failures:
                    self._promote(kind, variant)
                return result
        samples = Samples(inputs())
        number = 0
        while number <= _MOST_ATTEMPTS:
            samples = replace(
                samples,
                sizes={s: size for failure in failures for s, size in failure.sizes.items()},
                refuted=frozenset(f.condition for f in failures if f.condition is not None),
                general=number == _MOST_ATTEMPTS,
                cause=failures[-1].describe() if failures else kind.describe(),
            )
            try:
                with COMPILE_LOCK:
                    # While this call waited, another may have compiled just what it needs.
                    untried = [other for other in self.of(kind) if other not in tried]
                    number += not untried
                    variant = untried[0] if untried else build(kind, samples)
                    self._promote(kind, variant)
                tried = (*tried, variant)
                return attempt(variant)
            except Respecialise as failure:
                failures.append(failure.with_traceback(None))
        raise UnsupportedError(f"{failures[-1].site}: a rank or an axis changes during the run")

    def _promote(self, kind: CallKind, variant: Variant) -> None:
        others = [other for other in self.of(kind) if other is not variant]
        self.known[kind] = (variant, *others[: MOST_VARIANTS - 1])


def kind_of(signature: Signature, prepared: Mapping[str, Any], default: CallKind) -> CallKind:
    """That of a call, which is `default` if it overrides nothing and every rank is declared."""
    overridden = [port for port in signature.overridable if port.name in prepared]
    ranks = tuple(
        len(prepared[port.name].shape) if prepared[port.name] is not None else -1
        for port in (*signature.inputs, *overridden)
        if port.shape is None and port.type.startswith(("tensor(", "optional(tensor("))
    )
    return default._replace(overridden=tuple(port.name for port in overridden), ranks=ranks)
