"""Einsum, as matrix products of one operand after another."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from engine import ir
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True)
class _Labelled:
    """A tensor with a different label for each axis."""

    value: Value
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[Dim]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Value:
        return ir.transpose(self.value, [self.labels.index(label) for label in labels])

    def summed(self, wanted: Collection[str]) -> "_Labelled":
        gone = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        kept = [label for label in self.labels if label in wanted]
        return _Labelled(ir.reduce("add", self.value, gone), kept)


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    terms, output = _parse(equation, [operand.rank for operand in operands])
    sizes: dict[str, Dim] = {}
    for operand, term in zip(operands, terms):
        for label, size in zip(term, operand.shape):
            (sizes[label],) = ir.broadcast_shapes([sizes.get(label, 1)], [size])
    result, *others = (_read(ir.widened(x), term, sizes) for x, term in zip(operands, terms))
    for done, other in enumerate(others, 2):
        result = _contract(result, other, set(output).union(*terms[done:]))
    return result.summed(output).ordered(output).cast(operands[0].dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. An ellipsis's are numbers, counting down."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(ranks):
        raise ir.invalid(f"{equation!r} has {len(texts)} terms for {len(ranks)} inputs")
    terms = [_labels(text, rank - len(text) + 3) for text, rank in zip(texts, ranks)]
    if list(map(len, terms)) != list(ranks):
        raise ir.invalid(f"{equation!r} does not fit inputs of the ranks {list(ranks)}")
    uses = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(x for x in uses if x.isalpha() and uses[x] == 1))
    output = _labels(right, sum(label.isdigit() for label in uses))
    if len(set(output)) < len(output) or not set(output) <= set(uses):
        raise ir.invalid(f"the result of {equation!r} has a label that repeats or is in no input")
    return terms, output


def _labels(term: str, elided: int) -> list[str]:
    if not (match := _TERM.fullmatch(term)):
        raise ir.invalid(f"the term {term!r} is not letters with at most one ellipsis")
    head, ellipsis, tail = match.groups()
    return [*head, *map(str, range(elided if ellipsis else 0, 0, -1)), *tail]


def _read(x: Value, term: list[str], sizes: dict[str, Dim]) -> _Labelled:
    """Takes diagonals and broadcasts. An axis of 1 that others stretch is dropped."""
    pairs = zip(term, x.shape)
    labels = list({label: 0 for label, size in pairs if size != 1 or sizes[label] == 1})

    def at(i: Shape) -> Expr:
        position = dict(zip(labels, i))
        index = tuple(position.get(label, 0) for label in term)
        return x[ir.broadcast_index(index, x.shape, [sizes[label] for label in term])]

    return _Labelled(ir.tabulate([sizes[label] for label in labels], at), labels)


def _contract(a: _Labelled, b: _Labelled, wanted: set[str]) -> _Labelled:
    a, b = a.summed(wanted.union(b.labels)), b.summed(wanted.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    leading, depth = a.sizes(batch), ir.product(a.sizes(inner))
    left, right = a.ordered(batch + rows + inner), b.ordered(batch + inner + columns)
    if inner:
        left = ir.reshape(left, [*leading, ir.product(a.sizes(rows)), depth])
        right = ir.reshape(right, [*leading, depth, ir.product(b.sizes(columns))])
        shape = [*leading, *a.sizes(rows), *b.sizes(columns)]
        product = ir.reshape(ir.matmul(left, right).cast(left.dtype), shape)
    else:
        left = ir.unsqueeze(left, range(left.rank, left.rank + len(columns)))
        product = left * ir.unsqueeze(right, range(len(batch), len(batch) + len(rows)))
    return _Labelled(product, batch + rows + columns)
