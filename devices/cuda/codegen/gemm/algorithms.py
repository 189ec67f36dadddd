"""Matrix products and convolutions: the candidates for each, and the fixed choice among them."""

import math
from dataclasses import replace

from devices.cuda.codegen.code import PLAIN
from devices.cuda.codegen.elementwise.loops import loops
from devices.cuda.codegen.gemm import gemv, tensor_core
from devices.cuda.codegen.gemm.cublaslt import by_library, fuses_epilogue, library_condition
from devices.cuda.codegen.gemm.problem import Operand, Sums
from devices.cuda.codegen.gemm.simt import by_plain_tiles, plain_tiles
from devices.cuda.codegen.halves import DTYPES, as_stored, loaded, to_bits
from devices.cuda.codegen.module import Module, count, position_of
from devices.kernel.dtypes import F32, I8, U8, U16
from devices.kernel.expr import Expr
from devices.kernel.kernels import Loops, Product, Store
from devices.kernel.product import FEWEST_FOR_A_TILE, Arithmetic
from devices.kernel.symbolic import Dim, estimate, larger, smaller, terms

# About as many blocks as a large GPU has multiprocessors.
_ENOUGH_TILES = 128
# A piece of a split sum has at least this many stages, to repay its partial sums.
_FEWEST_STEPS, _MOST_PIECES = 4, 16
_MOST_VECTOR_ROWS = 16
_MOST_SCRATCH_ELEMENTS = 1 << 28
# Beside the plain tile, which up to its 128 rows decodes each weight once; and beside tensor cores.
_ROWS_WORTH_DECODING = {False: 129, True: 512}


def multiply(module: Module, body: Product) -> None:
    assert body.weights.element is not None
    a = Operand(body.rows.element, body.rows.inside, body.rows.fill)
    b = Operand(body.weights.element, packed=body.weights.packing is not None)
    batched = Sums(body.batch, body.m, body.n, (*body.taps, body.k), a, b, body.stores)
    # Batches that share one `b` are just more rows.
    own = tuple(c for c in body.batch if c in b.element.vars or body.rows.window)
    shared = tuple(counter for counter in body.batch if counter not in own)
    product = replace(batched, batch=own, rows=(*shared, *body.m))
    if min(estimate(body.n.extent), estimate(count(product.depth))) < FEWEST_FOR_A_TILE:
        _by_folds(module, product)
        return
    kind = _kind(module, body.arithmetic, a, b)
    if b.packed and not body.rows.window:
        _offer_vectors(module, product, _kind(module, body.arithmetic, b, a))
    if not _offer_library(module, [product, batched], kind) and product.dtype == F32:
        _offer_written_out(module, product, kind, bool(body.rows.window))
    if kind is not None:
        _offer_tensor_cores(module, product, kind)
    with module.candidate(PLAIN):
        by_plain_tiles(module, product)


def _kind(module: Module, arithmetic: Arithmetic, a: Operand, b: Operand) -> str | None:
    """The type of mma.cuh that may multiply `a` by `b`, if this GPU has one."""
    if arithmetic == "int32":
        dtypes = a.element.dtype, b.element.dtype
        signs = ", ".join(str(dtype == I8).lower() for dtype in dtypes)
        return f"Bytes<{signs}>" if set(dtypes) <= {U8, I8} else None
    kinds = {name: kind for kind, name in DTYPES.items()}
    kinds |= {"fp16": "F16", "bf16": "BF16", "tf32": "TF32"}
    kind = kinds.get(arithmetic) or kinds.get(module.precision)
    return kind if kind == "F16" or module.arch >= 80 else None


def _at_most(product: Sums, rows: int) -> Dim:
    """The condition that it has so few rows. No kernel is built just for an empty batch."""
    own = count(product.rows)
    return 1 * (own <= rows) * (math.gcd(*terms(own).values()) <= rows)


def _offer_vectors(module: Module, product: Sums, kind: str | None) -> None:
    is_wide = estimate(product.column.extent) >= 16 * _ENOUGH_TILES
    one, few = _at_most(product, 1), _at_most(product, _MOST_VECTOR_ROWS)
    # cuBLASLt shares plain weights among more rows than one block of ours does.
    is_plain = product.b.element.op == "load" and product.dtype == F32
    for shape, usable, preferred in (
        (gemv.THIN, one, int(not is_wide)),
        (gemv.ON_TENSOR_CORES, few * bool(kind), _at_most(product, 8)),
        (gemv.WIDE, one, int(is_wide and not kind)),
        (gemv.SEVERAL, (1 - one) * few * (not kind), _at_most(product, 4) if is_plain else 1),
    ):
        if usable != 0:
            with module.candidate(shape.name, usable, preferred):
                own = kind if shape == gemv.ON_TENSOR_CORES else None
                gemv.by_vectors(module, product, shape, own)


def _offer_library(module: Module, forms: list[Sums], kind: str | None) -> bool:
    """cuBLASLt takes the first of `forms` that it can.

    It has instructions and shapes that our tile lacks, which tell unless another launch must
    follow. It also reads weights that are not packed, in either order.
    """
    for product in forms:
        if (usable := library_condition(product, kind)) != 0:
            preferred: Dim = 1
            if kind is not None and product.b.packed:
                is_flat = _at_most(product, tensor_core.FLAT.rows)
                preferred = (1 - is_flat) * int(fuses_epilogue(module, product, kind))
            with module.candidate("cublaslt", usable, preferred):
                by_library(module, product, kind)
            return True
    return False


def _offer_tensor_cores(module: Module, product: Sums, kind: str) -> None:
    is_tall, is_flat = 1 - _at_most(product, 64), _at_most(product, tensor_core.FLAT.rows)
    # Before sm_80 loads wait in registers, and the largest tile leaves none for a window's indexes.
    has_room = module.arch >= 80 or len(product.depth) == 1
    for shape, usable in (
        (tensor_core.LARGE, is_tall * (product.column.extent > 64) * int(has_room)),
        (tensor_core.TALL, is_tall),
        (tensor_core.FLAT, _at_most(product, 32)),
        (tensor_core.SMALL, 1),
    ):
        if usable == 0:
            continue
        tiles = shape.tiles(product)
        preferred = is_flat if shape == tensor_core.FLAT else 1
        if shape.rows > 64:
            preferred = 1 * (tiles >= _ENOUGH_TILES)
        else:
            most = smaller(shape.steps(product, kind) // _FEWEST_STEPS, _MOST_PIECES)
            pieces = smaller(most, 2 * _ENOUGH_TILES // larger(tiles, 1))
            if (splits := usable * (pieces > 1)) != 0:
                # Only a GPU that is half idle repays the second launch.
                wanted = preferred * (2 * tiles <= _ENOUGH_TILES)
                with module.candidate(f"{shape.name} split", splits, wanted):
                    tensor_core.by_tensor_cores(module, product, kind, shape, larger(pieces, 2))
        with module.candidate(shape.name, usable, preferred):
            tensor_core.by_tensor_cores(module, product, kind, shape, 1)


def _offer_written_out(module: Module, product: Sums, kind: str | None, has_window: bool) -> None:
    """cuBLASLt may repay a pass that converts the rows or decodes the weights. In true float32,
    where we have no better tile than the plain one, so may a pass that writes out windows."""
    half = kind if kind in DTYPES else None
    sides = {
        "a": (*product.batch, *product.rows, *product.depth),
        "b": (*product.batch, product.column, *product.depth),
    }
    for name in ("a", "b"):
        stored = as_stored(getattr(product, name).value)
        if stored and stored[0] == half and not (has_window and name == "a"):
            del sides[name]
    rows, usable = count(product.rows), 1 * (kind is None or not has_window)
    is_large: Dim = 1 * (rows >= _ROWS_WORTH_DECODING[kind is not None])
    if "b" in sides and not as_stored(product.b.value):
        is_worthwhile = is_large
    else:  # With more tiles than this, the plain kernel fills the GPU.
        is_worthwhile = 1 * (plain_tiles(product) < _ENOUGH_TILES) if has_window else 1
    for counters in sides.values():
        is_worthwhile = is_worthwhile * (count(counters) <= _MOST_SCRATCH_ELEMENTS)

    def reading(slots: dict[str, int]) -> Sums:
        loads = {n: loaded(slot, position_of(sides[n]), half) for n, slot in slots.items()}
        a, b = (Operand(loads[n]) if n in loads else getattr(product, n) for n in ("a", "b"))
        return replace(product, a=a, b=b)

    # The slots are not yet known, and do not matter to the condition.
    condition = usable * is_worthwhile * library_condition(reading(dict.fromkeys(sides, 0)), kind)
    if condition == 0:
        return
    preferred = is_large if kind is not None and product.b.packed else 1
    with module.candidate("cublaslt, written out", condition, preferred):
        slots = {n: module.temporary(U16 if half else F32, count(c)) for n, c in sides.items()}
        for name, counters in sides.items():
            value = getattr(product, name).value
            value = to_bits(value, half) if half else value
            loops(module, Loops(counters, (Store(slots[name], position_of(counters), value),)))
        by_library(module, reading(slots), kind)


def _by_folds(module: Module, product: Sums) -> None:
    dtype = product.dtype
    term = product.a.value.cast(dtype) * product.b.value.cast(dtype)
    total = Expr("fold", dtype, (term,), product.depth, "add")
    # Rows first: a convolution's groups lie side by side in memory.
    counters = (*product.rows, *product.batch, product.column)
    if len(product.depth) == 1:
        counters = product.counters
    loops(module, Loops(counters, product.stores_of(total)))
