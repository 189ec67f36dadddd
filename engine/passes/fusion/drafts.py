"""The first form of each kernel: its own primitive, with loads of other values not yet resolved."""

from dataclasses import dataclass, field

from devices.kernel import kernels as kernel
from devices.kernel.dtypes import I64
from devices.kernel.expr import Expr, load, result
from devices.kernel.kernels import Body, Counters, Store
from devices.kernel.symbolic import Shape, flatten
from engine.graph import primitives
from engine.graph.primitives import counters_for, index_of
from engine.ir.maps import fault, when
from engine.passes.fusion.layouts import Item
from engine.passes.indexing import instantiate


@dataclass(eq=False)
class Draft:
    """A kernel whose slots are the numbers of a region's items."""

    item: Item
    body: Body
    #: The expressions that may load other values, each with the loops round it, outermost first.
    scopes: list[tuple[Expr, Counters]] = field(default_factory=list)
    nodes: dict[str, None] = field(default_factory=dict)


def renumbered(item: Item, part: Expr) -> Expr:
    """A part of an item's own expression, in the terms of its region."""
    if part.op == "load":
        return load(item.inputs[part.attr].number, part.dtype, *part.dims)
    return fault(part.dtype, f"{item.site}: {part.attr}") if part.op == "fault" else part


def first_draft(item: Item) -> Draft:
    op, counters = item.op, counters_for(item.shape)
    stores = (Store(item.number, item.offset(index_of(counters)), result(item.value.dtype)),)
    match op:
        case primitives.Map():
            value = instantiate((), op.body, (), lambda part: renumbered(item, part))
            loops = tuple(op.counters[axis] for axis in item.order)
            store = Store(item.number, item.offset(index_of(op.counters)), value)
            return Draft(item, kernel.Loops(loops, (store,)), [(value, loops)])
        case primitives.MatMul():
            *batch, m, n, k = counters_for((*item.shape, item.inputs[0].shape[-1]))
            a, b = item.operands
            packed = item.inputs[1].value.known
            return Draft(item, kernel.MatMul(tuple(batch), m, n, k, a, b, packed, stores))
        case primitives.Conv():
            return Draft(item, _conv(item, op))
        case primitives.Attention():
            return _attention(item, op, stores)
        case primitives.Scan():
            value = _read(item.inputs[0], index_of(counters))
            scan = kernel.Scan(counters[:-1], counters[-1], op.kind, value, stores)
            return Draft(item, scan, [(value, counters)])
        case primitives.Sort():
            key = _read(item.inputs[0], index_of(counters))
            sort = kernel.Sort(counters[:-1], counters[-1], key, op.descending, item.number)
            return Draft(item, sort, [(key, counters)])
        case primitives.Scatter():
            return _scatter(item, op)
    raise TypeError(f"{type(op).__name__} has no kernel")


def _read(item: Item, index: Shape) -> Expr:
    """An element, where an axis of size 1 is broadcast."""
    at = [0 if size == 1 else i for i, size in zip(index, item.shape, strict=True)]
    return load(item.number, item.value.dtype, *at)


def _conv(item: Item, op: primitives.Conv) -> kernel.Conv:
    x, w = item.inputs
    groups, *window, channels, filters = w.shape
    shape = (*item.shape[:-1], groups, filters)
    image, *pixel, group, n, k = counters = counters_for((*shape, channels))
    store = Store(item.number, flatten(index_of(counters[:-1]), shape), result(item.value.dtype))
    return kernel.Conv(
        image, tuple(pixel), group, n, k,
        x=item.operands[0].slot,
        w=item.operands[1].slot,
        sizes=x.shape[1:-1],
        window=tuple(size for size in window if isinstance(size, int)),
        strides=op.strides,
        dilations=op.dilations,
        pads=op.pads,
        packed=w.value.known,
        stores=(store,),
    )  # fmt: skip


def _attention(item: Item, op: primitives.Attention, stores: tuple[Store, ...]) -> Draft:
    q, k, v = item.inputs[:3]
    *batch, m, e, n, d = counters_for((*item.shape, k.shape[-1], q.shape[-1]))
    query, key, value = (
        _read(source, (*batch, *last)) for source, last in ((q, (m, d)), (k, (d, n)), (v, (n, e)))
    )
    score = instantiate(op.counters, op.score, (*batch, m, n), lambda part: renumbered(item, part))
    body = kernel.Attention(
        tuple(batch), m, n, d, e, query, key, value, score, op.nan_to_zero, stores
    )
    loops = ((query, m, d), (key, n, d), (value, n, e), (score, m, n))
    return Draft(item, body, [(expr, (*batch, *last)) for expr, *last in loops])


def _scatter(item: Item, op: primitives.Scatter) -> Draft:
    _, rows, updates = item.inputs
    update, column = counters_for(updates.shape)
    wanted = _read(rows, (update,))
    skipped = fault(I64, f"{item.site}: an index is out of range") - 1
    row, value = when(wanted < item.shape[0], wanted, skipped), _read(updates, (update, column))
    body = kernel.Scatter(update, column, row, value, op.kind, item.shape[0], item.number)
    return Draft(item, body, [(row, (update,)), (value, (update, column))])
