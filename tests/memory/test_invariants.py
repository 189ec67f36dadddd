"""Live blocks never overlap, statistics are exact, and everything is returned."""

import ctypes
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from devices import HostSource
from memory import InvalidFreeError, OutOfMemoryError, Stats, create_allocator

SIZES = st.one_of(
    st.integers(0, 2000), st.integers(0, 1 << 22), st.sampled_from([4096, 1 << 16, 1 << 21])
)


class Machine(RuleBasedStateMachine):
    def __init__(self, name, source):
        super().__init__()
        self.name, self.source = name, source
        self.allocator = None
        self.live = {}
        self.peak = self.hits = self.misses = 0

    @initialize(
        limit=st.sampled_from([None, 1 << 23]), idle_limit=st.sampled_from([None, 0, 1 << 20])
    )
    def create(self, limit, idle_limit):
        self.limit, self.idle_limit = limit, idle_limit
        self.allocator = create_allocator(
            self.name, self.source, limit=limit, idle_limit=idle_limit
        )

    @rule(nbytes=SIZES, failures=st.sampled_from([0, 0, 0, 1, 2]))
    def allocate(self, nbytes, failures):
        self.source.failures = failures
        before = self.source.allocations
        try:
            address = self.allocator.allocate(nbytes)
        except OutOfMemoryError as error:
            assert failures == 2 or self.limit is not None
            assert (error.asked, error.live) == (nbytes, sum(self.live.values()))
            return
        assert address not in self.live and address % self.source.alignment == 0
        self.live[address] = nbytes
        self.peak = max(self.peak, sum(self.live.values()))
        self.hits += self.source.allocations == before
        self.misses += self.source.allocations != before

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 100))
    def free_twice(self, choice):
        address = list(self.live)[choice % len(self.live)]
        del self.live[address]
        self.allocator.free(address)
        with pytest.raises(InvalidFreeError):
            self.allocator.free(address)

    @rule()
    def trim(self):
        self.allocator.trim()
        assert self.idle_bytes() == 0

    def idle_bytes(self):
        return sum(
            size
            for start, size in self.source.blocks.items()
            if not any(start <= address < start + size for address in self.live)
        )

    @invariant()
    def blocks_are_apart_and_inside_reserved_memory(self):
        for (address, size), (following, _) in pairwise(sorted(self.live.items())):
            assert address + size <= following
        for address, size in self.live.items():
            chunks = self.source.blocks.items()
            assert any(start <= address <= start + length - size for start, length in chunks)

    @invariant()
    def statistics_are_exact_and_limits_hold(self):
        assert self.allocator.stats() == Stats(
            sum(self.live.values()),
            self.source.used,
            self.peak,
            self.source.peak,
            self.hits,
            self.misses,
            self.source.allocations,
            self.source.frees,
        )
        assert self.limit is None or self.source.peak <= self.limit
        assert self.idle_limit is None or self.idle_bytes() <= self.idle_limit

    def teardown(self):
        if self.allocator is not None:
            for address in self.live:
                self.allocator.free(address)
            self.allocator.trim()
            assert self.source.blocks == {}


def test_any_sequence_with_raw_failures(name, make_source):
    run_state_machine_as_test(
        lambda: Machine(name, make_source()),
        settings=settings(
            max_examples=60, stateful_step_count=50, deadline=None, derandomize=True, database=None
        ),
    )


class FlakySource(HostSource):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)
        self.used = self.allocations = self.frees = 0

    def allocate(self, nbytes):
        if self.generator.random() < 0.2:
            raise MemoryError
        self.used += nbytes
        self.allocations += 1
        return super().allocate(nbytes)

    def free(self, address, nbytes):
        self.used -= nbytes
        self.frees += 1
        super().free(address, nbytes)


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_keep_their_own_bytes(name, frequent_switches):
    source = FlakySource()
    allocator = create_allocator(name, source)

    def work(mark):
        generator = random.Random(mark)
        held, served = [], 0
        for step in range(1500, -1, -1):
            size = generator.randrange(20_000)
            try:
                held.append((allocator.allocate(size), size))
                ctypes.memset(held[-1][0], mark, size)
                served += 1
            except OutOfMemoryError:
                pass
            while len(held) > (generator.randrange(8) if step else 0):
                address, size = held.pop(generator.randrange(len(held)))
                assert ctypes.string_at(address, size) == bytes([mark]) * size
                allocator.free(address)
        return served

    with ThreadPoolExecutor(8) as threads:
        served = sum(threads.map(work, range(1, 9)))
    allocator.trim()
    stats = allocator.stats()
    assert (stats.live, stats.reserved, source.used) == (0, 0, 0)
    assert stats.hits + stats.misses == served
    assert stats.misses == stats.raw_allocations == source.allocations
    assert stats.raw_frees == source.frees


class Owner:
    """Frees its block when the cycle collector finds it."""

    def __init__(self, allocator, nbytes):
        self.allocator, self.address, self.cycle = allocator, allocator.allocate(nbytes), self

    def __del__(self):
        self.allocator.free(self.address)


def test_the_collector_may_free_inside_allocate(name, source):
    allocator = create_allocator(name, source)
    owners = [Owner(allocator, 1024)]
    allocate = source.allocate

    def collect_and_allocate(nbytes):
        owners.clear()
        gc.collect()
        return allocate(nbytes)

    source.allocate = collect_and_allocate
    allocator.allocate(1 << 20)
    assert allocator.stats().live == 1 << 20


@pytest.mark.filterwarnings("error")
def test_a_collected_allocator_returns_everything_once(name, source):
    allocator = create_allocator(name, source, idle_limit=0)
    allocator.allocate(5000)
    Owner(allocator, 1024)
    reference = weakref.ref(allocator)
    del allocator
    gc.collect()
    assert reference() is None
    assert source.blocks == {} and source.frees == source.allocations


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.needs("fork")
def test_fork_while_another_thread_allocates(name, frequent_switches):
    allocator = create_allocator(name, HostSource())
    shared = allocator.allocate(1 << 20)
    ctypes.memset(shared, 1, 16)
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            allocator.free(allocator.allocate(3000))

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(10):
            child = os.fork()
            if child == 0:
                status = 1
                try:
                    signal.alarm(20)
                    ctypes.memset(shared, 2, 16)
                    allocator.free(allocator.allocate(3000))
                    allocator.trim()
                    status = 0
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()
    assert ctypes.string_at(shared, 16) == b"\1" * 16


INTERRUPTED = """
import _thread, itertools, random, signal, sys, time
from devices import HostSource
from memory import PooledAllocator

pool = PooledAllocator(HostSource())
generator = random.Random(0)
live = {}
sys.setswitchinterval(1e-5)

def press_after(seconds):
    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, seconds)
    else:
        _thread.start_new_thread(lambda: (time.sleep(seconds), _thread.interrupt_main()), ())

for _ in range(1000):
    try:
        press_after(generator.uniform(1e-5, 3e-4))
        while True:
            size = generator.randrange(1, 9000)
            live[pool.allocate(size)] = size
            if len(live) > 20:
                address = generator.choice(list(live))
                del live[address]
                pool.free(address)
    except KeyboardInterrupt:
        pool.trim()
    for (address, size), (following, _) in itertools.pairwise(sorted(live.items())):
        assert address + size <= following
"""


def test_the_pool_works_after_ctrl_c_at_any_moment():
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", INTERRUPTED], cwd=root, check=True, timeout=60)
