"""A few long rows use the whole GPU, with results that do not depend on the order of blocks."""

import numpy as np
import pytest
from onnx import helper

import engine
from devices.cuda import BACKEND
from devices.kernel.dtypes import F32, I64
from devices.kernel.expr import Expr, load, result
from devices.kernel.kernels import Kernel, Loops, Scan, Sort, Store
from devices.kernel.symbolic import var
from tests.devices.harness import S0, S1, S2, blank, fold, random, run

ROW, COLUMN = var("row", S0), var("column", S1)
AT = ROW * S1 + COLUMN
X = load(0, F32, AT)
SUM = Loops((ROW,), (Store(1, ROW, fold("add", X, COLUMN)),))
SCAN = Scan((ROW,), COLUMN, "add", X, (Store(1, AT, result(F32)),))


def blocks(body, *sizes):
    out = I64 if isinstance(body, Sort) else F32
    kernel = Kernel(body, (F32, out), (S0, S1, S2)[: len(sizes)])
    return [call.blocks for call in BACKEND.target("sm_90", "fp32").code(kernel).calls(sizes)]


@pytest.mark.parametrize(
    ("sizes", "of_sum", "of_scan"),
    [
        ((1, 32767), [1], [1]),
        ((1, 32768), [8, 1], [8, 8]),
        ((1, 1 << 31), [1024, 1], [1024, 1024]),
        ((128, 1 << 20), [1024, 128], [1024, 1024]),
        ((129, 1 << 20), [129], [129]),
    ],
)
def test_blocks_of_each_launch(sizes, of_sum, of_scan):
    assert (blocks(SUM, *sizes), blocks(SCAN, *sizes)) == (of_sum, of_scan)


def test_selection_shrinks_its_grid_where_a_sort_does_not():
    best = Sort((ROW,), COLUMN, X, True, 1, S2)
    assert blocks(best, 1, 128_000, 50) == [32, 1, 1]
    assert blocks(best, 1, 1 << 24, 10) == [4096, 10, 1]
    assert blocks(best, 1000, 64, 8) == [32, 32]
    assert blocks(Sort((ROW,), COLUMN, X, True, 1), 1, 128_000)[1:] == [500] * 10


def test_results_repeat_in_any_order_of_blocks(emulator):
    data, found = random(1, 50_001), []
    for emulator.warp_order in ("forward", "backward"):
        found += [run(SUM, [data], [blank(1)], data.shape)[0].tobytes()]
        found += [run(SCAN, [data], [blank(*data.shape)], data.shape)[0].tobytes()]
    assert found[:2] == found[2:]


@pytest.mark.usefixtures("any_gpu")
def test_a_guarded_fold_is_not_taken_out_of_its_guard():
    bad = Expr.apply("when", X > 99, Expr("fault", F32, dims=(1,)), X)
    value = Expr.apply("when", load(1, I64, ROW) > 0, fold("max", bad, COLUMN), 5)
    data = random(2, 33_000)
    data[1, 7] = 100
    body = Loops((ROW,), (Store(2, ROW, value + fold("min", X, COLUMN)),))
    (got,) = run(body, [data, np.array([1, 0])], [blank(2)], data.shape, faults=("read",))
    np.testing.assert_array_equal(got, np.array([data[0].max(), 5], F32) + data.min(1))


def model_of(op, constants=(), outputs=("y",), **attributes):
    names = [f"c{n}" for n in range(len(constants))]
    nodes = [
        helper.make_node("Constant", [], [n], value_ints=[c]) for n, c in zip(names, constants)
    ]
    nodes.append(helper.make_node(op, ["x", *names], outputs, **attributes))
    x = helper.make_tensor_value_info("x", 1, ["n"])
    graph = helper.make_graph(
        nodes, op, [x], list(map(helper.make_empty_tensor_value_info, outputs))
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    model = engine.load(proto.SerializeToString(), device="cuda:0")
    return lambda x: model(x=x)[outputs[-1]]


@pytest.mark.parametrize("last", [0, 1])
def test_arg_max_with_ties_and_nan(grids, last):
    model = model_of("ArgMax", select_last_index=last)
    for length, wanted in [(32767, [1]), (40_000, [10, 10, 1])]:
        x = random(length)
        x[[5000, 20_000, 30_000]] = 9
        assert model(x) == (30_000 if last else 5000)
        x[[9000, 25_000]] = np.nan
        grids.clear()
        assert model(x) == (25_000 if last else 9000)
        assert grids == wanted


def test_operators_on_a_long_vector(grids):
    x = np.round(random(40_000) * 9)
    cases = [
        (model_of("ReduceSum"), x.sum(), [10, 1]),
        (model_of("CumSum", [0], exclusive=1, reverse=1), x.sum() - x.cumsum(), [10, 10]),
        (model_of("TopK", [5], ("y", "at")), np.argsort(-x, kind="stable")[:5], [10, 1, 1]),
    ]
    for model, wanted, launches in cases:
        grids.clear()
        np.testing.assert_array_equal(model(x), wanted)
        assert grids[: len(launches)] == launches
