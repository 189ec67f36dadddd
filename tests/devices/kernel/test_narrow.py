"""Legalised kernels use native dtypes only, and agree with ml_dtypes bit for bit."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from devices.kernel.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I32,
    I64,
    NATIVE,
    U8,
    U16,
    U32,
    U64,
    is_float,
)
from devices.kernel.expr import Expr, const, load, result, walk
from devices.kernel.kernels import Loops, Scan, Scatter, Sort, Store
from devices.kernel.narrow import E8M0, legalise, storage_dtype
from devices.kernel.symbolic import Sym, var
from engine.interpreter.expressions import Evaluation, Fault

SMALL_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SMALL_FLOATS += ["float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
FLOATS = [F16, BF16, *(np.dtype(getattr(ml_dtypes, name)) for name in SMALL_FLOATS)]
INTEGERS = [np.dtype(getattr(ml_dtypes, name)) for name in ("int4", "uint4", "int2", "uint2")]
NARROW = FLOATS + INTEGERS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every(dtype):
    bits = (ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)).bits
    return np.arange(1 << bits).astype(storage_dtype(dtype)).view(dtype)


def evaluate(expr, counter, arrays):
    return np.broadcast_to(Evaluation(arrays, {}).inside([counter]).expr(expr), counter.extent)


def legalised(function, *arrays):
    """The result of the legalised kernel, and that of the kernel as it was."""
    i = var("i", len(arrays[0]))
    value = function(*(load(slot, array.dtype, i) for slot, array in enumerate(arrays)))
    (store,) = legalise(Loops((i,), (Store(len(arrays), i, value),))).stores
    assert {expr.dtype for expr in walk(store.value)} <= NATIVE
    assert store.value.dtype == storage_dtype(value.dtype)
    stored = [array.view(storage_dtype(array.dtype)) for array in arrays]
    return evaluate(store.value, i, stored).view(value.dtype), evaluate(value, i, arrays)


def assert_same(got, want):
    """The same bits, but that any NaN stands for any other."""
    assert got.dtype == want.dtype
    numbers = ~np.isnan(want.astype(F64))
    np.testing.assert_array_equal(~np.isnan(got.astype(F64)), numbers)
    bits = f"u{got.itemsize}"
    np.testing.assert_array_equal(got.view(bits)[numbers], want.view(bits)[numbers])


def around_every_tie(dtype, source):
    values = np.unique(every(dtype).astype(F64))
    values = values[np.isfinite(values)]
    beyond = [values[-1] + (values[-1] - values[-2]) * step for step in (0.5, 1, 2)]
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, beyond, [0, 1e-45, 3.4e38]])
    points = points.astype(source)
    near = [points, np.nextafter(points, source.type(np.inf)), np.nextafter(points, source.type(0))]
    positive = np.concatenate([*near, np.array([np.inf, np.nan, 1e300, 1e-300]).astype(source)])
    return np.concatenate([positive, -positive])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_value_decodes(dtype):
    values = every(dtype)
    assert_same(legalised(lambda x: x.cast(F32), values)[0], values.astype(F32))
    assert_same(legalised(lambda x: x.cast(BOOL), values)[0], values.astype(F32) != 0)


@pytest.mark.parametrize("source", [F32, F64], ids=str)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_floats_round_once(dtype, source):
    noise = np.random.default_rng(0).integers(0, 1 << 32, 50_000).astype(U32).view(F32)
    values = np.concatenate([around_every_tie(dtype, source), noise[~np.isnan(noise)]])
    want = values.astype(dtype)
    assert legalised(lambda x: x.cast(dtype), values)[0].tobytes() == want.tobytes()
    assert_same(legalised(lambda x: x.cast(dtype).cast(F32), values)[0], want.astype(F32))


@pytest.mark.parametrize("source", [I32, U32, I64, U64], ids=str)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_integers_round_once_or_wrap(dtype, source):
    ties = [(257 << shift) + off for shift in range(55) for off in (-1, 0, 1)]
    ties += [(3 << shift) + off for shift in range(61) for off in (-1, 0, 1)]
    values = np.array([*range(-300, 300), *ties, *(-tie for tie in ties)]).astype(source)
    assert_same(legalised(lambda x: x.cast(dtype), values)[0], values.astype(dtype))


def test_casts_between_narrow_types():
    for source, target in itertools.permutations(NARROW, 2):
        assert_same(*legalised(lambda x, target=target: x.cast(target), every(source)))


@pytest.mark.parametrize("dtype", [dtype for dtype in NARROW if dtype != E8M0], ids=str)
def test_arithmetic_rounds_after_each_operation(dtype):
    a, b = np.random.default_rng(1).choice(every(dtype), (2, 20_000))
    assert_same(*legalised(lambda x, y: (x + y) * y - 1, a, b))
    assert_same(*legalised(lambda x, y: Expr.apply("where", x * y < y, -x, abs(y)) + x, a, b))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_moved_value_keeps_its_bits(dtype):
    values, i = every(dtype), var("i", 4)
    mask = np.ones(len(values), BOOL)
    got, _ = legalised(lambda x, keep: Expr.apply("when", keep, x, 1), values, mask)
    assert got.tobytes() == values.tobytes()
    chosen = Expr.apply("where", load(1, BOOL, i), load(0, dtype, i), 1)
    scatter = legalise(Scatter(i, var("c", 1), const(0, I64), chosen, "set", 1, 2))
    assert {expr.op for expr in walk(scatter.value)} == {"where", "load", "const"}


def test_bitcasts():
    assert_same(*legalised(lambda x: x.bitcast(F16).cast(F32), np.arange(1 << 16).astype(U16)))
    assert_same(*legalised(lambda x: (x * 3).bitcast(U16), np.linspace(-9, 9, 99).astype(BF16)))


def test_a_fold_accumulates_in_the_wide_type():
    k = var("k", 4096)
    total = Expr("fold", F16, (load(0, F16, k),), (k,), "add")
    got, _ = legalised(lambda _: total, np.ones(4096, F16))
    assert got[0] == 4096


def test_data_indexes_and_faults():
    def gather(position, _):
        at = position.cast(I64)
        element = load(1, BF16, Sym("data", at, 3))
        return Expr.apply("when", at < 3, element, Expr("fault", BF16, attr="outside")) * 2

    table = np.array([5, 6, 7], BF16)
    got, _ = legalised(gather, np.array([2, 0, 1], ml_dtypes.uint4), table)
    assert got.tolist() == [14, 10, 12]
    with pytest.raises(Fault, match="outside"):
        legalised(gather, np.array([2, 0, 9], ml_dtypes.uint4), table)


def test_sorts_and_scans_see_values():
    i = var("i", 8)
    assert legalise(Sort((), i, load(0, F16, i), False, 1)).key.dtype == F32
    scan = legalise(Scan((), i, "add", load(0, BF16, i), (Store(1, i, result(BF16)),)))
    assert scan.value.dtype == F32
    assert result(F32) in walk(scan.stores[0].value)


def test_native_kernels_are_unchanged():
    i = var("i", 8)
    body = Loops((i,), (Store(1, i, load(0, U8, i).cast(F32) * 2),))
    assert legalise(body) == body
