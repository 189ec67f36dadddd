"""The runner and the pool: jumps, polls, threads, forks and the floating-point mode."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from devices import DeviceError
from devices.cpu import BACKEND, backend, jit
from devices.cpu.machine import host
from devices.cpu.runtime.pool import POOL
from devices.kernel.dtypes import BOOL, F32, I64
from devices.kernel.expr import Expr, load
from devices.kernel.kernels import Kernel, Loops, Store
from devices.kernel.symbolic import var
from devices.segment import Jump, Launch, Ref, Segment
from memory import plan
from tests.devices.harness import S0, open_context, random, segment_of

FIRST, SECOND, THIRD = (Ref("operand", n) for n in range(3))
MANY = 1 << 20


def mapping(function):
    i = var("i", S0)
    kernel = Kernel(Loops((i,), (Store(1, i, function(load(0, F32, i))),)), (F32, F32), (S0,))
    segment = segment_of([Launch(kernel, (FIRST, SECOND), (S0,))], 1, [4 * S0] * 2, symbols=(S0,))
    program = open_context("cpu").load(segment, [])

    def call(x):
        out = np.empty_like(x)
        program((x.size,), [x, out], None)
        return out

    call.program = program
    return call


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(backend, "usable_cores", lambda: 8)
    monkeypatch.setattr(backend, "default_threads", lambda: 8)


def counting_loop():
    """Adds one to its second operand until that reaches the first."""
    limit, count = load(0, I64, 0), load(1, I64, 0) + 1
    step = Kernel(
        Loops((), (Store(2, 0, count), Store(3, 0, count < limit))), (*[I64] * 3, BOOL), ()
    )
    steps = (Launch(step, (FIRST, SECOND, SECOND, THIRD), ()), Jump(3, THIRD), Jump(0))
    return open_context("cpu").load(Segment((), 1, 2, (8, 8, 1), steps, (), plan([])), [])


def test_a_long_loop_polls_and_resumes():
    polls, count = [], np.zeros(1, I64)
    counting_loop()((), [np.array([3_000_000]), count, np.zeros(1, BOOL)], lambda: polls.append(1))
    assert count == 3_000_000
    assert polls


def test_a_poll_stops_an_endless_loop_and_the_next_run_starts_afresh():
    def stop():
        raise TimeoutError

    program, count = counting_loop(), np.zeros(1, I64)
    with pytest.raises(TimeoutError):
        program((), [np.array([1 << 62]), np.zeros(1, I64), np.zeros(1, BOOL)], stop)
    program((), [np.array([5]), count, np.zeros(1, BOOL)], stop)
    assert count == 5


def test_workers_keep_denormals(eight_cores):
    tiny = np.full(MANY, 1e-30, F32)
    got = mapping(lambda x: x * 1e-10)(tiny)
    assert got.all() and (got == tiny * F32.type(1e-10)).all()


def test_many_callers_share_many_workers(eight_cores):
    double = mapping(lambda x: x * 2)

    def check(seed):
        x = random(MANY // (1 + seed % 7), seed=seed)
        return (double(x) == x * 2).all()

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(check, range(40)))
    assert POOL.threads >= 8


def test_workers_sleep_when_idle_and_wake_for_work(eight_cores):
    slow, x = mapping(lambda x: Expr.apply("tan", x)), random(MANY)
    slow(x)
    workers = {t.native_id for t in threading.enumerate() if t.name.startswith("engine-")}

    def times():
        return [thread for thread in psutil.Process().threads() if thread.id in workers]

    def changes_during(action):
        before = times()
        action()
        return before != times()

    assert not all(changes_during(lambda: time.sleep(0.2)) for _ in range(100))
    assert any(changes_during(lambda: slow(x)) for _ in range(100))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.needs("fork")
def test_a_forked_child_gets_workers_of_its_own(eight_cores):
    double, x = mapping(lambda x: x * 2), random(MANY)
    double(x)
    if (child := os.fork()) == 0:
        right = POOL.threads == 1 and (double(x) == x * 2).all() and POOL.threads == 8
        os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_prepared_calls_are_bounded():
    double = mapping(lambda x: x * 2)
    for size in range(3 * double.program._calls.most):
        np.testing.assert_array_equal(double(np.ones(size, F32)), np.full(size, 2))
    assert len(double.program._calls) <= double.program._calls.most


def test_code_for_another_processor_is_refused():
    other = "avx2" if "neon" in host().features else "neon"
    with pytest.raises(DeviceError, match="cannot run"):
        open_context("cpu", target=BACKEND.target(other, "fp32"))
    with pytest.raises(DeviceError, match=r"avx2, avxvnni, avx512, .*, neon"):
        BACKEND.target("sm_90", "fp32")


def test_code_that_needs_a_missing_function_is_never_loaded():
    source = "declare void @absent()\ndefine void @f() {\ncall void @absent()\nret void\n}"
    with pytest.raises(DeviceError, match="absent"):
        jit.object_code(source, host())
