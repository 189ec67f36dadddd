"""The time and memory that one rendering may take. Both grow in proportion to the messages.

Nothing can interrupt a call into C, so the size of a result is bounded before it is computed.
Signals and limits on the process are not used: they serve only one thread, and not on Windows.
"""

import re
import sys
from collections.abc import Iterable, Mapping, MappingView, Set, Sized
from time import perf_counter, thread_time
from typing import Any, TypeVar

from jinja2 import Environment, TemplateRuntimeError, nodes

T = TypeVar("T")

#: Of the thread's processor time, so that a busy machine refuses nothing.
SECONDS = 3.0
_SECONDS_A_CHARACTER = 20e-6
#: The size of any one value: a character counts 1, and an item of a container `ITEM`.
SIZE = 1 << 20
_SIZE_A_CHARACTER = 8
ITEM = 8
#: What all values together may hold, apart from a share that grows with the size above.
_BYTES = 48 << 20
_INT_BITS = 64
#: The longest input of the filters that take quadratic time.
_QUADRATIC = 10_000
#: What compiling may cost, about eight times what the largest published templates do. Jinja's work
#: at a node grows with its depth, and at a statement with the names of all variables.
_SOURCE, _NODES_BY_DEPTH, _STATEMENTS_BY_NAMES = 200_000, 250_000, 5_000_000
#: The statements that copy all variables.
_COPYING = nodes.Block, nodes.Include, nodes.Import, nodes.FromImport
_PERCENT_FIELD = re.compile(r"[%)][-#0 +]*(\*|\d*)(?:\.(\*|\d*))?")


class LimitError(TemplateRuntimeError):
    pass


def parse_within_limits(environment: Environment, source: str) -> nodes.Template:
    if len(source) > _SOURCE:
        raise LimitError(f"it is longer than {_SOURCE:,} characters")
    tree = environment.parse(source)
    level: list[nodes.Node] = tree.body
    depth, work, statements, names = 0, 0, 0, set[str]()
    while level:
        depth += 1
        work += len(level) * (10 + depth)
        names |= {node.name for node in level if isinstance(node, nodes.Name | nodes.Macro)}
        statements += sum(
            20 if isinstance(n, _COPYING) else isinstance(n, nodes.Stmt) for n in level
        )
        level = [child for node in level for child in node.iter_child_nodes()]
    letters = sum(10 + len(name) for name in names)
    if work > _NODES_BY_DEPTH or statements * letters > _STATEMENTS_BY_NAMES:
        raise LimitError("it has more than can be compiled quickly")
    return tree


class Budget:
    def __init__(self, inputs: object) -> None:
        self.size, self._check_at = sys.maxsize, float("inf")
        given = self.measure(inputs)
        self.size = SIZE + _SIZE_A_CHARACTER * given
        self._seconds = SECONDS + _SECONDS_A_CHARACTER * given
        self._deadline, self._check_at = thread_time() + self._seconds, 0.0
        self._most_bytes, self._bytes = _BYTES + 8 * self.size, 0
        self._values: dict[int, object] = {}

    def tick(self) -> None:
        if perf_counter() > self._check_at:  # The thread's own clock is slower to read.
            if (left := self._deadline - thread_time()) <= 0:
                raise LimitError(f"it ran for more than {self._seconds:.0f} seconds")
            self._check_at = perf_counter() + left

    def allow(self, size: float) -> None:
        if size > self.size:
            raise LimitError(f"it makes a value of more than {self.size:,} characters")

    def measure(self, value: object, indent: int = 0, level: int = 1) -> int:
        """About its length in print. A list that holds another twice counts it twice."""
        if isinstance(value, str | bytes):
            return len(value)
        self.tick()
        if isinstance(value, Mapping):
            value = [*value, *value.values()]
        if not isinstance(value, list | tuple | range | Set | MappingView):
            return len(repr(value))
        size = 0
        for item in value:  # type: ignore[union-attr]
            size += ITEM + indent * level + self.measure(item, indent, level + 1)
            self.allow(size)
        return size

    def keep(self, value: T) -> T:
        """Counts a new value, for as long as the template refers to it."""
        self.tick()
        if isinstance(value, int):
            if type(value) is int and value.bit_length() > _INT_BITS:
                raise LimitError(f"it makes a number of more than {_INT_BITS} bits")
        elif id(value) not in self._values:
            if isinstance(value, str | bytes | list | tuple):
                self.allow(len(value))
            self._values[id(value)] = value
            self._bytes += _bytes_of(value)
            if self._bytes > self._most_bytes:
                self._forget_unused()
        return value

    def _forget_unused(self) -> None:
        """Text that is built by appending makes many copies, of which only the last is in use."""
        self._values[0] = object()
        counts = {key: sys.getrefcount(value) for key, value in self._values.items()}
        self._values = {key: self._values[key] for key, n in counts.items() if n > counts[0]}
        self._bytes = sum(map(_bytes_of, self._values.values()))
        if self._bytes > self._most_bytes * 3 // 4:
            raise LimitError(f"it holds more than {self._most_bytes * 3 // 4 >> 20} MiB")

    def check(self, name: str, subject: Any, others: list[Any]) -> None:
        """Refuses an operator, filter, test or method that would be too large or too slow."""
        size, rest = self.measure(subject), sum(map(self.measure, others))
        numbers = [abs(x) for x in others if isinstance(x, int)]
        widest = max([*numbers, *(len(x) for x in others if isinstance(x, str | bytes))], default=0)
        is_text = isinstance(subject, str | bytes)
        text = subject.decode("latin-1") if isinstance(subject, bytes) else subject
        match name:
            case "center" | "ljust" | "rjust" | "zfill" | "to_bytes":
                self.allow(widest)
            case "batch" | "slice":
                self.allow(ITEM * widest)
            case "round":
                self.allow(widest * self.size / 1000)
            case "expandtabs" if is_text:
                self.allow(text.count("\t") * widest)
            case "indent":
                self.allow((len(str(text).splitlines()) + 1) * widest)
            case "tojson":
                separators = sum(self.measure(x) for x in others if isinstance(x, list | tuple))
                self.allow(widest)
                self.measure(subject, widest + max(separators - 3 * ITEM, 0))
            case "replace" if is_text and len(others) > 1:
                found = subject.count(others[0])
                self.allow(min([found, *(n for n in others[2:] if n >= 0)]) * len(others[1]))
            case "join" if is_text and others:
                self.allow(size * len(others[0]))
            case "translate" if is_text and others:
                table = others[0].values() if isinstance(others[0], Mapping) else others[0] or ()
                self.allow(size * max((len(x) for x in table if isinstance(x, Sized)), default=1))
            case "%" | "odd" | "even" | "divisibleby" if is_text:
                self.allow(text.count("%") * (rest + _percent_width(text, others)))
            case "strip" | "lstrip" | "rstrip" | "rfind" | "rindex" | "rsplit" | "rpartition":
                self.allow(size * rest / 1000)  # These compare each character with each.
            case "sum" if not all(isinstance(x, str | int | float) for x in others):
                self.allow(size * len(subject) / 1000)
            case "wordwrap" | "urlize" | "striptags" | "pprint":
                if size > _QUADRATIC:
                    raise LimitError(f"{name} takes at most {_QUADRATIC:,} characters")
                self.allow(size * rest / ITEM)
            case "encode" | "decode" if re.search("puny|idna", repr(others), re.IGNORECASE):
                raise LimitError(f"it may not {name} host names, which takes quadratic time")

    def check_operator(self, operator: str, left: Any, right: Any) -> None:
        if operator == "*":
            for items, times in (left, right), (right, left):
                if isinstance(items, Sized) and isinstance(times, int):
                    self.allow(len(items) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            if abs(left) > 1 and right > _INT_BITS:
                raise LimitError(f"it makes a number of more than {_INT_BITS} bits")
        elif operator != "+":
            self.check(operator, left, [right])


def _percent_width(form: str, values: Iterable[Any]) -> float:
    """The greatest width or precision in `form % values`."""
    widths = {width for field in _PERCENT_FIELD.findall(form) for width in field if width}
    given = (x for value in values if isinstance(value, tuple) and "*" in widths for x in value)
    written = map(float, widths - {"*"})
    return max([*written, *(abs(x) for x in given if isinstance(x, int))], default=0)


def _bytes_of(value: object) -> int:
    """With a string's mask, a container's new numbers, and the entry that counts it."""
    if isinstance(value, str):
        return str.__sizeof__(value) + len(value) + 500
    is_container = isinstance(value, list | tuple | dict | set)
    return sys.getsizeof(value) * (1 + is_container) + 200
