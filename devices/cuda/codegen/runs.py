"""Reads neighbouring terms of an operand together, with the widest loads that its offsets allow.

The operand's expression is written out for each term of a run, so this serves any weight format.
Loading and decoding are apart, so that a kernel can do other work while the loads are under way.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from devices.cuda.codegen.function import CudaFunction, certain_parts
from devices.cuda.codegen.packs import certain_loads
from devices.cuda.codegen.scalars import c_type, literal
from devices.cuda.codegen.sums import Operand
from devices.kernel.dtypes import F32, I8, I32, U8
from devices.kernel.expr import Expr, Rewriter, children
from devices.kernel.kernels import rewrite
from devices.kernel.symbolic import Dim, Sym, ceil_div, smaller, terms, var

CHUNK_BYTES = 16
_SAMPLED_LENGTH = 8


class _Load(NamedTuple):
    """One instruction, which puts `items`, neighbours in memory, into words from `word` on."""

    items: list[Expr]
    word: int

    @property
    def nbytes(self) -> int:
        return len(self.items) * self.items[0].dtype.itemsize


class Run:
    """The `elements` for each value of `counter`. Unless `inside` holds, they are all the fill.

    Terms past the last are zero.
    """

    def __init__(self, operand: Operand, term: Sym, length: int) -> None:
        self.operand, self.length = operand, length
        self.counter = var("run", ceil_div(term.extent, length))
        places = [self.counter * length + n for n in range(length)]
        is_whole = term.extent % length == 0
        clamped = places if is_whole else [smaller(place, term.extent - 1) for place in places]
        each = [rewrite(operand, Rewriter({term: place})) for place in clamped]
        self.inside: Dim = 1
        if len({one.inside for one in each}) == 1:
            self.inside, each = each[0].inside, [replace(one, inside=1) for one in each]
        self.elements = [one.value for one in each]
        if not is_whole:
            self.elements = [
                Expr.apply("where", place < term.extent, element, 0)
                for place, element in zip(places, self.elements)
            ]
        self.loads: list[_Load] = []
        self.words = 0
        for items in _neighbours(certain_loads(self.elements)):
            self.loads.append(_Load(items, self.words))
            self.words += -(-self.loads[-1].nbytes // 4)
        self._bit_of = {
            item: 32 * load.word + 8 * n * item.dtype.itemsize
            for load in self.loads
            for n, item in enumerate(load.items)
        }

    def fetch(self, function: CudaFunction) -> None:
        """Writes the loads into the array `raw`."""
        for load in self.loads:
            first = load.items[0]
            element = function.element(first.attr, first.dims[0])
            if len(load.items) == 1:
                function.line(f"raw[{load.word}] = word_of({element});")
                continue
            checked = "" if self.operand.packed else f", is_aligned(b{first.attr})"
            target = f"load_words<{load.nbytes // 4}>(raw + {load.word}"
            function.line(f"{target}, &{element}{checked});")

    def recall(self, function: CudaFunction) -> None:
        """Makes the elements read what was fetched."""
        for item, bit in self._bit_of.items():
            function.known[item] = f"item_of<{c_type(item.dtype)}>(raw[{bit // 32}], {bit % 32})"
        for expr in _certain(self.elements):
            whole, zero = expr.args if expr.op == "sub" else (expr, None)
            if (code := self._code(whole)) is None:
                continue
            biased, bias = code
            if zero is None:
                function.known[expr] = f"({biased} - {literal(bias, F32)})"
            elif _is_small_integer(zero):  # The sum is exact, and serves the whole run.
                function.known[expr] = f"({biased} - {function.value(zero + bias)})"

    def _code(self, expr: Expr) -> tuple[str, int] | None:
        """For a float that is a few bits of a byte: the text of it plus a bias, and that bias."""
        if expr.op != "cast" or expr.dtype != F32:
            return None
        (byte,), shift, bits = expr.args, 0, 8
        if byte.op == "and" and byte.dtype == I32 and byte.args[0].op == "shr":
            (wide, by), mask = byte.args[0].args, _number(byte.args[1])
            shift, bits = _number(by), mask.bit_length()
            is_field = shift >= 0 and 0 < mask == (1 << bits) - 1 and shift + bits <= 8
            if not is_field or wide.op != "cast" or wide.args[0].dtype != U8:
                return None
            (byte,) = wide.args
        if byte not in self._bit_of or byte.dtype not in (U8, I8):
            return None
        word, bit = divmod(self._bit_of[byte] + shift, 32)
        flipped, bias = (" ^ 0x80808080", 128) if byte.dtype == I8 else ("", 0)
        return f"biased_code<{bit}, {bits}>(raw[{word}]{flipped})", bias + (1 << 23 - bit % 16)


@lru_cache(maxsize=256)
def run_of(operand: Operand, term: Sym, length: int) -> Run:
    return Run(operand, term, length)


def best_length(operand: Operand, term: Sym, least: int, most: int) -> int:
    """The power of two at which a run's densest part fills a chunk, if the terms divide so."""
    in_slot: dict[int, list[Expr]] = defaultdict(list)
    for load in run_of(operand, term, _SAMPLED_LENGTH).loads:
        in_slot[load.items[0].attr] += load.items
    densest = max(in_slot.values(), key=len, default=[])
    nbytes, length = sum(item.dtype.itemsize for item in densest) or CHUNK_BYTES, least
    while length < most and length * nbytes < CHUNK_BYTES * _SAMPLED_LENGTH:
        if term.extent % (2 * length) != 0:
            break
        length *= 2
    return length


def _neighbours(loads: list[Expr]) -> Iterator[list[Expr]]:
    """Groups that one aligned instruction can load. What data indexes is read when it is used."""
    rows: dict[tuple[int, Dim], dict[int, Expr]] = defaultdict(dict)
    for load in loads:
        if not children(load) and load.dtype.itemsize <= 4:
            place = terms(load.dims[0]).get((), 0)
            rows[load.attr, load.dims[0] - place][place] = load
    for (_, start), row in rows.items():
        while row:
            first = min(row)
            itemsize, scales = row[first].dtype.itemsize, (first, *terms(start).values())
            counts = (nbytes // itemsize for nbytes in (CHUNK_BYTES, 8, 4, itemsize))
            count = next(
                count
                for count in counts
                if all(scale % count == 0 for scale in scales)
                and all(first + n in row for n in range(count))
            )
            yield [row.pop(first + n) for n in range(count)]


def _certain(roots: list[Expr]) -> list[Expr]:
    seen: dict[Expr, None] = {}
    pending = list(roots)
    while pending:
        if (expr := pending.pop()) not in seen:
            seen[expr] = None
            pending += certain_parts(expr)
    return list(seen)


def _number(expr: Expr) -> int:
    """The value of an integer constant, or else -1."""
    if expr.op == "cast" and expr.dtype == I32:
        (expr,) = expr.args
    return expr.attr if expr.op == "const" and isinstance(expr.attr, int) else -1


def _is_small_integer(expr: Expr) -> bool:
    if expr.op == "const":
        return bool(abs(expr.attr) <= 256 and expr.attr == int(expr.attr))
    return expr.op == "cast" and expr.args[0].dtype in (U8, I8)
