"""The profiler. Counts are exact, and times only have to make sense."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import engine
from engine.tools.profiler import profiler as profiler_module
from tests.engine.samples import (
    assert_close,
    counter,
    dense,
    dense_answer,
    normal,
    proto,
    run_python,
    tokens,
    transformer,
    transformer_answer,
)


def profiled(model, feed, **settings):
    profiler = engine.Profiler(engine.load(model, **{"device": "cpu"} | settings))
    return profiler, profiler.run(feed)


def of_kind(profiler, kind):
    return [operation for operation in profiler.operations if operation.kind == kind]


def test_a_product_with_its_epilogue(device):
    x = normal(10, 24)
    profiler, (y,) = profiled(dense(), {"x": x}, device=device)
    assert_close(y, dense_answer(x))
    (product,) = of_kind(profiler, "matmul")
    assert (product.nodes, product.device, product.calls) == (("p", "s", "y"), device, 1)
    assert product.flops == 2 * 10 * 24 * 24 + 2 * 10 * 24
    assert product.nbytes == 4 * (2 * 10 * 24 + 24 * 24 + 24)
    assert 0 < product.seconds < profiler.totals.seconds
    moved = (profiler.totals.transfers, profiler.totals.transferred_bytes)
    assert moved == ((0, 0) if device == "cpu" else (2, 2 * x.nbytes))


def test_an_element_counts_once_and_a_table_only_by_its_rows():
    text = "g (float[1,16,9,9] x) => (float[1,16,7,7] y) { y = Conv(x, w) }"
    profiler, _ = profiled(proto(text, {"w": normal(16, 16, 3, 3)}), {"x": normal(1, 16, 9, 9)})
    (conv,) = of_kind(profiler, "conv")
    assert conv.flops == 2 * 49 * 16 * 16 * 9
    assert conv.nbytes == 4 * (16 * 81 + 16 * 16 * 9 + 16 * 49)
    text = "g (int64[N] i) => (float[N,32] y) { y = Gather(table, i) }"
    profiler, _ = profiled(proto(text, {"table": normal(1000, 32)}), {"i": np.arange(5)})
    (gather,) = profiler.operations
    assert (gather.flops, gather.nbytes) == (0, 5 * 8 + 2 * 5 * 32 * 4)


def test_a_model_on_two_devices(gpu):
    feed = tokens(1, 6)
    placement = {"table": "cpu", "ids": "cpu"}
    profiler, (y,) = profiled(transformer(), feed, device=gpu, placement=placement)
    assert_close(y, transformer_answer(feed))
    (attention,) = of_kind(profiler, "attention")
    assert attention.flops >= 4 * 6 * 6 * 32
    moves = [(move.device, move.nbytes) for move in of_kind(profiler, "transfer")]
    assert (gpu, 6 * 32 * 4) in moves and ("cpu", y.nbytes) in moves
    assert profiler.totals.allocations > 0
    times = [operation.seconds for operation in profiler.operations]
    assert times == sorted(times, reverse=True)


def test_each_trip_of_a_loop_counts_and_the_timeline_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(profiler_module, "MOST_SPANS", 20)
    profiler, (y,) = profiled(counter(), {"trips": 50, "x": np.zeros(2, np.float32)})
    assert y.tolist() == [50, 50]
    assert [each.calls for each in profiler.operations if "w" in each.nodes] == [50]
    profiler.save_trace(tmp_path / "trace.json")
    assert len(json.loads((tmp_path / "trace.json").read_text())) == 20


def test_the_trace_nests_operations_in_their_call(tmp_path):
    profiler, _ = profiled(dense(), {"x": normal(1, 24)})
    profiler.save_trace(tmp_path / "trace.json")
    kernel, call = json.loads((tmp_path / "trace.json").read_text())
    assert (kernel["name"], kernel["ph"], call["name"]) == ("p, s, y", "X", "main")
    assert (
        0 <= call["ts"] <= kernel["ts"] < kernel["ts"] + kernel["dur"] <= call["ts"] + call["dur"]
    )


def test_threads_share_a_profiler_and_a_bad_call_leaves_it_whole():
    profiler, _ = profiled(dense(), {"x": normal(1, 24)})
    profiler.clear()
    with pytest.raises(engine.InputError):
        profiler.run({"x": normal(1, 5)})
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: profiler.run({"x": normal(1 + n % 2, 24)}), range(100)))
    (product,) = profiler.operations
    assert (profiler.totals.calls, product.calls, product.flops) == (100, 100, 150 * 2 * 24 * 25)
    assert pickle.loads(pickle.dumps(profiler)).operations == []


def test_the_interpreter_cannot_be_profiled():
    with pytest.raises(engine.ConfigError, match='executor="vm"'):
        engine.Profiler(engine.load(dense(), executor="interpreter"))


def test_it_is_not_even_imported_unless_it_is_used():
    code = """
        import engine.ort as ort
        from tests.engine.samples import dense, normal
        ort.InferenceSession(dense().SerializeToString()).run(None, {"x": normal(1, 24)})
        print("engine.tools.profiler" in sys.modules)"""
    assert run_python(code) == "False"
