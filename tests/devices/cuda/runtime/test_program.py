"""Contexts and programs: graphs, memory, faults, threads and forks."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from devices import DeviceError, counters, get_device
from devices.cache import DiskCache
from devices.cuda import BACKEND, state
from devices.cuda.backend import CudaBackend
from devices.cuda.memory import queue
from devices.device import KernelFault
from devices.kernel.dtypes import BF16, F32, I64
from devices.kernel.expr import Expr, load
from devices.kernel.kernels import Kernel, Loops, Scatter, Store
from devices.kernel.symbolic import var
from devices.segment import Launch, Ref
from memory import OutOfMemoryError
from tests import cuda_emulator
from tests.cuda_emulator import real_compiler
from tests.devices.harness import S0, open_context, random, segment_of

AT = var("at", S0)
X = load(0, F32, AT)
IN, OUT, TEMP = Ref("operand", 0), Ref("operand", 1), Ref("temp", 0)


def mapping(value):
    return Kernel(Loops((AT,), (Store(1, AT, value),)), (F32, F32), (S0,))


class Doubler:
    """Computes 2x + 1 in two kernels. A value above 1000 is a fault."""

    def __init__(self, allocator="pooled", **limits):
        self.context = open_context(allocator=allocator, **limits)
        checked = Expr.apply("when", X > 1000, Expr("fault", F32, dims=(1,)), X * 2)
        launches = [
            Launch(mapping(checked), (IN, TEMP), (S0,)),
            Launch(mapping(X + 1), (TEMP, OUT), (S0,)),
        ]
        segment = segment_of(launches, 1, [4 * S0] * 2, [4 * S0], (S0,), ("too large",))
        self.program = self.context.load(segment, [])

    def start(self, x):
        out = self.context.empty(F32, x.shape)
        self.program((x.size,), [self.context.receive(x), out], None)
        return out

    def check(self, x):
        np.testing.assert_array_equal(self.context.finish([self.start(x)])[0], 2 * x + 1)


def test_a_hot_run_is_one_graph_launch(emulator):
    doubler = Doubler()
    for seed in range(3):
        doubler.check(random(100, seed=seed))
    emulator.counts.clear()
    doubler.check(random(100, seed=3))
    assert emulator.counts == {
        "uploads": 1,
        "device_copies": 2,
        "graph_launches": 1,
        "downloads": 2,  # The output and the fault flag.
        "synchronizations": 1,
    }


def test_no_graph_where_its_copies_would_outnumber_the_launches(emulator):
    context, other = open_context(allocator="pooled"), Ref("operand", 2)
    launches = [Launch(mapping(X + 1), (IN, out), (8,)) for out in (OUT, other)]
    program = context.load(segment_of(launches, 1, [32] * 3), [])
    for _ in range(3):
        program((), [context.receive(random(8)) for _ in range(3)], None)
    assert (emulator.counts["launches"], emulator.counts["captures"]) == (6, 0)


def test_the_naive_allocator_runs_without_graphs_and_keeps_nothing(emulator):
    doubler = Doubler("naive")
    for _ in range(3):
        doubler.check(random(100))
    assert emulator.counts["captures"] == emulator.used[0] == 0


def test_replays_leave_earlier_outputs_alone(any_gpu):
    doubler, inputs = Doubler(), [random(50, seed=seed) for seed in range(5)]
    outputs = doubler.context.finish([doubler.start(x) for x in inputs])
    np.testing.assert_array_equal(outputs, 2 * np.array(inputs) + 1)


def test_a_graph_updates_state_once_a_run(any_gpu):
    context, column = open_context(allocator="pooled"), var("column", 1)
    add = Kernel(
        Scatter(AT, column, load(0, I64, AT), load(1, F32, AT), "add", 3, 2), (I64, F32, F32), (S0,)
    )
    constants = [context.receive(np.array([2, 0, 2])), context.receive(np.ones(3, F32))]
    launch = Launch(add, (Ref("constant", 0), Ref("constant", 1), IN), (3,), TEMP)
    program = context.load(segment_of([launch], 0, [12], [1024]), constants)
    state = context.receive(np.zeros(3, F32))
    for _ in range(4):
        program((), [state], None)
    assert context.to_host(state).tolist() == [4, 0, 8]


def test_graphs_are_bounded_and_trim_frees_everything(emulator, monkeypatch):
    monkeypatch.setattr(state, "MOST_GRAPHS", 3)
    doubler = Doubler()
    for size in range(1, 9):
        doubler.check(random(size))
        doubler.check(random(size))
    assert emulator.counts["captures"] == 8
    assert doubler.context.allocator.stats().live == 3 * 1024
    doubler.context.trim()
    assert not any(emulator.used.values())
    doubler.check(random(8))


def test_a_dropped_model_returns_its_memory(emulator):
    doubler = Doubler()
    for _ in range(3):
        doubler.check(random(9))
    del doubler
    gc.collect()
    assert emulator.used[0] == 0


def test_a_fault_is_raised_once_and_in_its_own_thread(any_gpu):
    doubler = Doubler()
    for _ in range(3):  # Directly, on capture, and on replay.
        bad = doubler.start(np.full(8, 2000, F32))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(doubler.check, random(7)).result()
        with pytest.raises(KernelFault, match="too large"):
            doubler.context.to_host(bad)
    doubler.check(random(8))


@pytest.mark.parametrize("allocator", ["naive", "pooled"])
def test_many_threads_share_a_program(any_gpu, allocator):
    doubler = Doubler(allocator)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(doubler.check, [random(60 + n % 3, seed=n) for n in range(60)]))


def test_out_of_memory_raises_and_graphs_make_way():
    with cuda_emulator.install(devices=1, capacity=1 << 20) as emulator:
        doubler = Doubler()
        for _ in range(2):
            doubler.check(random(8000))
        assert emulator.counts["captures"] == 1
        for size in (1 << 17, 1 << 58):
            with pytest.raises(OutOfMemoryError):
                doubler.start(np.broadcast_to(np.float32(0), size))
        doubler.context.storage(1 << 20)
        doubler.check(random(8000))


@pytest.mark.parametrize("staged", [1 << 20, 0])
def test_copies_keep_every_kind_of_array(any_gpu, monkeypatch, staged):
    monkeypatch.setattr(queue, "_LARGEST_STAGED", staged)
    context = open_context()
    for array in (random(4, 6).T, random(5).astype(BF16), np.array(True), random(0, 3)):
        original, tensor = array.copy(), context.receive(array)
        array[...] = 0
        np.testing.assert_array_equal(context.to_host(tensor), original, strict=True)


def test_a_copy_between_gpus_follows_the_writer_and_precedes_reuse(emulator):
    doubler, other = Doubler(), open_context("cuda:1")
    moved = other.receive(doubler.start(random(64)))
    doubler.check(random(64, seed=1))  # Takes the block that the copy reads.
    assert moved.device == "cuda:1"
    np.testing.assert_array_equal(other.to_host(moved), 2 * random(64) + 1)


def test_the_current_device_is_left_as_it_was(emulator):
    emulator.thread.device = 1
    Doubler().check(random(4))
    assert emulator.thread.device == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.needs("fork")
def test_use_after_fork_raises(any_gpu):
    doubler = Doubler()
    kept = doubler.start(random(4))
    if (child := os.fork()) == 0:
        refused = 0
        try:
            for use in (lambda: doubler.check(random(4)), kept.numpy, lambda: get_device("cuda")):
                with pytest.raises(DeviceError, match="spawn"):
                    use()
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    doubler.check(random(4))


def test_a_missing_gpu_names_the_remedy(emulator, monkeypatch):
    with pytest.raises(DeviceError, match="this machine has cuda:0, cuda:1"):
        get_device("cuda:2")
    emulator.devices = 0
    with pytest.raises(DeviceError, match="CUDA_VISIBLE_DEVICES"):
        get_device("cuda:0")
    monkeypatch.setattr("ctypes.CDLL", lambda name: None)
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.api.runtime", None)
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    with pytest.raises(DeviceError, match=r"pip install .tensor-engine\[cuda13\]"):
        CudaBackend().devices()


def test_with_no_driver_cupy_is_not_imported():
    script = """
import ctypes, sys
from devices import DeviceError, get_device
def missing(name): raise OSError(name)
ctypes.CDLL = missing
try: get_device("cuda:0")
except DeviceError as error: print(error)
print([name for name in sys.modules if name.startswith(("cupy", "devices.cuda.codegen"))])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "no NVIDIA driver" in output and output.endswith("[]\n")


@real_compiler.needed
def test_compiling_needs_no_gpu_and_is_cached(tmp_path):
    cache, kernels, reports = DiskCache(tmp_path), [mapping(X + 1)] * 2, []
    before = counters["compiles"]
    for _ in range(2):
        BACKEND.target("sm_90", "fp32").compile(kernels, cache, lambda *at: reports.append(at))
    assert (counters["compiles"] - before, reports) == (1, [(0, 1), (1, 1)])
    for arch, message in [("sm_999", "choose from sm_75"), ("sm_60", "older"), ("-G", "sm_90")]:
        with pytest.raises(DeviceError, match=message):
            BACKEND.target(arch, "fp32").compile(kernels, cache)
