"""A model in a service: threads, fork, pickling, stopping a run, and leaving."""

import gc
import multiprocessing
import pickle
import random
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import engine
import engine.ort as ort
from devices import counters
from engine.vm.instructions import Branch
from memory import PooledAllocator
from tests.engine.samples import (
    VOCABULARY,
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
from tests.systems import resident_bytes

ENDLESS = {"trips": np.array(1 << 62), "x": np.zeros(2, np.float32)}


def load(model, **settings):
    return engine.load(model, device="cpu", **settings)


def test_eight_threads_make_ten_thousand_calls():
    model = load(transformer())
    feeds = [tokens(batch, length) for batch in (1, 2, 3, 8) for length in range(1, 48, 2)]
    cases = [(feed, transformer_answer(feed)) for feed in feeds]
    faults = [
        (engine.RunError, lambda feed: feed | {"ids": feed["ids"] + VOCABULARY}),
        (engine.InputError, lambda feed: feed | {"ids": feed["ids"].astype(np.int32)}),
        (engine.InputError, lambda feed: {"ids": feed["ids"]}),
        (
            engine.ShapeError,
            lambda feed: {"ids": np.ones((1, 3), int), "mask": np.ones((1, 2), int)},
        ),
    ]

    def call(seed):
        rng = random.Random(seed)
        for _ in range(125):
            feed, answer = rng.choice(cases)
            if rng.random() < 0.1:
                error, spoil = rng.choice(faults)
                with pytest.raises(error):
                    model(spoil(feed))
            else:
                y = model(feed)["y"]
                assert y.shape == answer.shape and np.abs(y - answer).max() < 1e-3

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(16)))
        warm = resident_bytes()
        list(pool.map(call, range(16, 80)))
        assert resident_bytes() - warm < 16 << 20
    gc.collect()
    stats = model.memory_stats()["cpu"]
    assert stats.live == 0 and stats.peak_reserved < 32 << 20


def test_an_idle_model_uses_no_cpu(tmp_path):
    onnx.save(dense(600), tmp_path / "model.onnx")
    code = """
        import time
        model = engine.load(sys.argv[1], threads=2)
        model(x=np.ones((600, 600), np.float32))
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(1)
        print(time.process_time() - before)"""
    assert float(run_python(code, tmp_path / "model.onnx")) < 0.02


def test_many_models_share_one_pool_of_threads():
    x = normal(600, 600)
    load(dense(600), threads=2)(x=x)
    before = threading.active_count()
    models = [load(dense(600, seed), threads=2) for seed in range(3)]
    for seed, model in enumerate(models):
        assert_close(model(x=x)["y"], dense_answer(x, seed))
    assert threading.active_count() <= before


def test_threads_that_need_one_new_variant_compile_it_once(tmp_path, monkeypatch):
    model = load(proto("g (float[] x) => (float[] y) { y = Neg(x) }"), cache_dir=tmp_path)
    compiler = model.executable.compiler
    built, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *given: built.append(1) or build(*given))
    start = threading.Barrier(8)

    def call(number):
        start.wait()
        return model(x=np.full(number + 1, number, np.float32))["y"].tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(8))) == [[-n] * (n + 1) for n in range(8)]
    assert len(built) == 1


@pytest.mark.needs("fork")
def test_a_model_works_in_children_forked_while_it_runs(tmp_path):
    onnx.save(dense(600), tmp_path / "model.onnx")
    code = """
        import os, signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        model, x = engine.load(sys.argv[1], threads=2), np.ones((300, 600), np.float32)
        want = model(x=x)["y"].copy()
        def keep_busy():
            while True:
                assert np.array_equal(model(x=x)["y"], want)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(100)
                models = model, engine.load(sys.argv[1])
                os._exit(not all(np.allclose(m(x=x)["y"], want, 1e-3, 1e-3) for m in models))
            print(os.waitpid(child, 0)[1])"""
    assert run_python(code, tmp_path / "model.onnx").split() == ["0"] * 10


@pytest.mark.parametrize("kind", ["onnx", "external", "saved", "bytes", "deleted"])
def test_a_model_pickles(tmp_path, kind):
    path, x = tmp_path / "model", normal(2, 600)
    onnx.save(dense(600), path, "protobuf", save_as_external_data=kind == "external")
    if kind == "saved":
        engine.compile(path, device="cpu").save(path := path.with_suffix(".engine"))
    model = load(path.read_bytes() if kind == "bytes" else path, threads=1)
    if kind == "deleted":  # Wine would keep the name for as long as the file is open.
        path.rename(tmp_path / "gone").unlink()
    data, compiles = pickle.dumps(model), counters["compiles"]
    again = pickle.loads(data)
    assert_close(again(x=x)["y"], dense_answer(x))
    assert (again.config, counters["compiles"]) == (model.config, compiles)
    assert (len(data) > 1 << 20) == (kind in ("bytes", "deleted"))


def test_a_pickle_refuses_a_file_that_has_changed(tmp_path):
    onnx.save(dense(600), tmp_path / "model.onnx")
    data = pickle.dumps(load(tmp_path / "model.onnx"))
    onnx.save(dense(600, seed=1), tmp_path / "model.onnx")
    with pytest.raises(engine.ModelError, match="has changed since the model was pickled"):
        pickle.loads(data)


def test_a_session_goes_to_a_spawned_worker():
    session, x = ort.InferenceSession(dense(), providers=["CPUExecutionProvider"]), normal(2, 24)
    session.run(None, {"x": x})
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        (y,) = pool.apply_async(session.run, (None, {"x": x})).get(300)
    assert_close(y, dense_answer(x))


@pytest.fixture(params=["native", "bytecode", "interpreter"])
def looping(request):
    """A model whose loop is native, in bytecode, or interpreted. It must work after the test."""
    executor = "interpreter" if request.param == "interpreter" else "vm"
    through = "s = Cast <to = 8> (v)  u = Cast <to = 1> (s)"  # No kernel handles text.
    model = load(counter(through) if request.param == "bytecode" else counter(), executor=executor)
    if executor == "vm":
        (main,) = model.executable.code.functions
        has_branch = any(isinstance(step, Branch) for step in main.instructions)
        assert has_branch == (request.param == "bytecode")
    assert model(trips=2, x=[0, 1])["y"].tolist() == [2, 3]
    yield model
    assert model(trips=3, x=[0, 1])["y"].tolist() == [3, 4]


def test_a_timeout_stops_an_endless_loop(looping):
    with pytest.raises(engine.CancelledError, match=r"timeout of 0\.05 s"):
        looping(ENDLESS, timeout=0.05)
    for timeout in 0, -1, "1", float("nan"):
        with pytest.raises(engine.ConfigError, match="timeout"):
            looping(ENDLESS, timeout=timeout)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_stops_an_endless_loop(looping):
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, ctrl_c).start()
        looping(ENDLESS)


def test_ctrl_c_is_not_lost_while_a_tensor_is_freed(monkeypatch):
    model, presses, free = load(counter(), plan_memory=False), [ctrl_c], PooledAllocator.free

    def free_and_press(allocator, address):
        free(allocator, address)
        if presses:
            presses.pop()()

    monkeypatch.setattr(PooledAllocator, "free", free_and_press)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(1000):
            model(trips=100, x=[0, 0])


def test_terminate_stops_an_endless_loop(looping):
    session, options = ort.InferenceSession(looping.executable), ort.RunOptions()
    threading.Timer(0.1, setattr, [options, "terminate", True]).start()
    with pytest.raises(engine.CancelledError, match="terminate"):
        session.run(None, ENDLESS, options)
    options.terminate = False
    assert session.run(None, {"trips": 1, "x": [0, 1]}, options)[0].tolist() == [1, 2]


def test_the_process_exits_cleanly_while_models_run(tmp_path):
    onnx.save(dense(600), tmp_path / "dense.onnx")
    onnx.save(counter(), tmp_path / "counter.onnx")
    code = """
        import threading, time
        wide, loop = engine.load(sys.argv[1], threads=2), engine.load(sys.argv[2])
        def multiply():
            while True:
                wide(x=np.ones((900, 600), np.float32))
        for work in multiply, multiply, lambda: loop(trips=1 << 62, x=[0, 0]):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(float(sys.argv[3]))
        sys.exit(7)"""
    for delay in 0, 0.01, 0.2:
        run_python(code, tmp_path / "dense.onnx", tmp_path / "counter.onnx", delay, status=7)


def test_ctrl_c_during_a_compile_leaves_nothing_broken(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    model = proto("g (float[N] x) => (float[N] y) { a = Sinh(x)  b = Floor(a)  y = Cos(b) }")
    with pytest.raises(KeyboardInterrupt):
        load(model, cache_dir=tmp_path, progress=interrupt)
    with ThreadPoolExecutor(1) as pool:  # Another thread would wait for a lock that was left held.
        assert pool.submit(load, model, cache_dir=tmp_path).result(120)(x=[0])["y"] == 1


def test_a_dropped_model_is_freed():
    model = load(transformer())
    model(tokens(2, 40))
    largest = max((c.array for c in model.executable.code.constants), key=np.size)
    remains = weakref.ref(model), weakref.ref(largest)
    del model, largest
    gc.collect()
    assert [reference() for reference in remains] == [None, None]
